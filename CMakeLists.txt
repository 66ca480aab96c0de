cmake_minimum_required(VERSION 3.19)
project(diffqr LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Only jaxlib's headers are needed, so it is located without being imported.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

nanobind_add_module(
  _launcher NOMINSIZE
  csrc/launcher/cuda.cc
  csrc/launcher/ffi.cc
  csrc/launcher/module.cc
  csrc/launcher/plan.cc
  csrc/launcher/tensors.cc)
target_compile_features(_launcher PRIVATE cxx_std_17)
target_include_directories(_launcher SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(_launcher PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS _launcher LIBRARY DESTINATION diffqr)
install(DIRECTORY csrc/kernels/ DESTINATION diffqr/kernels)
