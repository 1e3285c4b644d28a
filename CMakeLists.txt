cmake_minimum_required(VERSION 3.24)
project(vadfast LANGUAGES CXX)

option(VADFAST_CUDA "Build the CUDA module" OFF)
option(VADFAST_CHECKS "Build the program of tests/native, and nothing that needs Python" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# With a generator expression, Visual Studio adds no folder for the configuration.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY $<1:${CMAKE_BINARY_DIR}>)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY $<1:${CMAKE_BINARY_DIR}>)
# Static, since another package may have loaded an older msvcp140.dll, in which std::mutex crashes.
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)

include(csrc/compiler.cmake)
include_directories(csrc)
if(NOT VADFAST_CHECKS)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
endif()

add_subdirectory(csrc/cpu)
if(NOT VADFAST_CHECKS)
  add_subdirectory(csrc/engine)
endif()
if(VADFAST_CUDA)
  enable_language(CUDA)
  add_subdirectory(csrc/cuda)
endif()
