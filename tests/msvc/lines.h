// scripts/msvc must print the lines that end in "refused", and no other.
#include <unistd.h> // refused

const auto twice = [](int a) __attribute__((always_inline)) { return 2 * a; }; // refused
#define RARELY(condition) __builtin_expect(condition, 0) // refused
const Point point = {.x = 1}; // refused
const bool both = a and b; // refused
const ssize_t size = 0; // refused
const unsigned long bits = 0; // refused
const auto high = 1UL << 40; // refused
const float near = 0; // refused

const unsigned long long wide = 1ULL << 40; // not __attribute__
const char *text = "near and far", quote = '"', *more = "long";

#if defined(__GNUC__)
__attribute__((cold)) void cold();
#elif __CUDA_ARCH__ >= 900
__attribute__((cold)) void cold(); // refused
#endif

#if defined(_MSC_VER) && !defined(__clang__)
#define INLINE [[msvc::forceinline]]
#else
#define INLINE __attribute__((always_inline))
#endif
