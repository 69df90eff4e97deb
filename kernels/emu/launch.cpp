// The kernels as host code. It is compiled once for each warp width, with TOPK_EMULATED_LAUNCH named for it.

#include "../kernels.h"

using namespace ggml_topk;

extern "C" const char* TOPK_EMULATED_LAUNCH(const Launch* launch, const void* argument,
                                            Emulation* emulation) {
    return with_kernel(*launch, [&]<class Argument>(void (*kernel)(Argument)) {
        const auto entry = [=](const void* given) { kernel(*static_cast<const Argument*>(given)); };
        return emu::run({entry, argument, sizeof(Argument)}, *launch, WARP, *emulation);
    });
}
