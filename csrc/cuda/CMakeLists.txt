pybind11_add_module(_cuda NO_EXTRAS module.cpp gaussian.cu latents.cu)
set_target_properties(_cuda PROPERTIES
  CUDA_ARCHITECTURES "80-real;90"  # machine code for both, and PTX for later cards
  CUDA_RUNTIME_LIBRARY Static      # so that the module loads where there is no driver
  CUDA_STANDARD 17
  CUDA_VISIBILITY_PRESET hidden)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# torch loads a CUDA runtime of its own, whose symbols must not stand in for this one's.
target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
