# Builds the contenders into OUT. `bench/run` sets the variables.

NVCC_FLAGS = -std=c++17 -O3 -DNDEBUG -arch=$(ARCH) -Xcompiler -fPIC,-fvisibility=hidden
COMPILE = $(CUDA)/bin/nvcc $(NVCC_FLAGS) -c $< -o $@
LINK = $(CUDA)/bin/nvcc -arch=$(ARCH) -shared -Xlinker --no-undefined,--exclude-libs=ALL,--gc-sections,-s $^ -o $@
OWN = -Xcompiler -Wall,-Wextra,-Werror

# Peers get the flags of their own builds.
PEER = -use_fast_math -extended-lambda --expt-relaxed-constexpr
GGML = $(LLAMA)/ggml
GGML_FLAGS = $(PEER) -DGGML_CUDA_USE_GRAPHS -I$(GGML)/include -I$(GGML)/src
CCCL_3_5 = -I$(CCCL)
CCCL_3_6 = $(addprefix -I$(FLASHINFER)/cccl/,cub thrust libcudacxx/include)

all: ours peers
ours: $(OUT)/ours.so
peers: $(addprefix $(OUT)/,floor.so ggml.so ggml-cccl-3.5.so cub-3.5.so cub-3.6.so flashinfer.so)
.PHONY: all ours peers
.SECONDARY:

$(OUT)/%.so: $(OUT)/%.o
	$(LINK)
$(OUT)/ours.so: $(ARCHIVE)
$(OUT)/ggml.so: $(OUT)/top-k.o $(OUT)/argsort.o
$(OUT)/ggml-cccl-3.5.so: $(OUT)/ggml.o $(OUT)/top-k-cccl-3.5.o $(OUT)/argsort.o
	$(LINK)

$(OUT)/ours.o: contenders/ours.cpp contenders/contender.h ../../include/ggml-topk.h
	$(COMPILE) $(OWN) -I../../include
$(OUT)/floor.o: contenders/floor.cu contenders/contender.h
	$(COMPILE) $(OWN)
$(OUT)/flashinfer.o: contenders/flashinfer.cu contenders/contender.h
	mkdir -p $(OUT)/empty/tvm/ffi && touch $(OUT)/empty/tvm/ffi/error.h
	$(COMPILE) $(PEER) $(CCCL_3_6) -I$(FLASHINFER)/include -I$(OUT)/empty
$(OUT)/flashinfer-sampling.o: contenders/flashinfer-sampling.cu contenders/contender.h
	$(COMPILE) $(PEER) $(CCCL_3_6) -I$(FLASHINFER)/include -I$(CURAND)
$(OUT)/cub-3.5.o: contenders/cub.cu contenders/contender.h
	$(COMPILE) $(PEER) $(CCCL_3_5)
$(OUT)/cub-3.6.o: contenders/cub.cu contenders/contender.h
	$(COMPILE) $(PEER) $(CCCL_3_6)
$(OUT)/ggml.o: contenders/ggml.cu contenders/contender.h
	$(COMPILE) $(GGML_FLAGS)
$(OUT)/top-k.o $(OUT)/argsort.o: $(OUT)/%.o: $(GGML)/src/ggml-cuda/%.cu
	$(COMPILE) $(GGML_FLAGS)
$(OUT)/top-k-cccl-3.5.o: $(GGML)/src/ggml-cuda/top-k.cu
	$(COMPILE) $(GGML_FLAGS) $(CCCL_3_5)
