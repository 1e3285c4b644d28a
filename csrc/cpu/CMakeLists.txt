find_package(Threads REQUIRED)
pybind11_add_module(_cpu NO_EXTRAS module.cpp team.cpp)
target_compile_options(_cpu PRIVATE -Wall -Wextra)
target_link_libraries(_cpu PRIVATE Threads::Threads)

# kernels.cpp is compiled once per instruction set, and module.cpp chooses at run time.
function(add_instruction_set name lanes)
  add_library(${name} OBJECT kernels.cpp)
  target_compile_definitions(${name} PRIVATE VAD_KERNELS=${name}_kernels VAD_LANES=${lanes})
  target_compile_options(${name} PRIVATE
    -Wall -Wextra -ffp-contract=fast -fno-math-errno -fno-strict-aliasing ${ARGN})
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

add_instruction_set(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 8 -mavx2 -mfma)
  add_instruction_set(avx512 16 -mavx512f -mavx512dq -mavx512vl -mfma)
  target_compile_definitions(_cpu PRIVATE VAD_X86)
endif()
