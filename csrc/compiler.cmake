# Refuses a compiler that cannot build the kernels, and finds what it builds for and how it spells its flags.
include(CheckCXXSourceCompiles)

check_cxx_source_compiles([[
  #include <new>
  #include <thread>
  #if defined(_WIN32) && !defined(__clang__)
  #error MSVC has no vector types, and MinGW does not align its stack for AVX
  #endif
  typedef float Floats __attribute__((vector_size(16)));
  typedef int Ints __attribute__((vector_size(16)));
  int main() {
    const Floats x = __builtin_convertvector(Ints{}, Floats);
    if constexpr (sizeof(std::align_val_t) > 0) return int((x > 1.0f ? x : -x)[0]);
  }]] VADFAST_COMPILER_WORKS)
if(NOT VADFAST_COMPILER_WORKS)
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} cannot build the kernels")
endif()
message(STATUS "The compiler can build the kernels")  # setup.py looks for this line

# The compiler is asked, because CMAKE_SYSTEM_PROCESSOR can name the host, as on a Mac.
check_cxx_source_compiles("int main() { return __x86_64__; }" VADFAST_X86)

if(MSVC)  # clang-cl, to which -Wall means every warning that it has
  set(VADFAST_WARNINGS /W4)
  set(VADFAST_FLAG_PREFIX /clang:)
else()
  set(VADFAST_WARNINGS -Wall -Wextra)
endif()
