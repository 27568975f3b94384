# OpenBLAS and CUTLASS come from Python packages where those are installed, so that pip needs no other help.
find_package(Threads REQUIRED)
if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
else()
  find_package(Python COMPONENTS Interpreter)
endif()

# Sets `result` to the folder of an installed Python package, or to nothing.
function(find_python_package name result)
  set(folder "")
  if(Python_EXECUTABLE)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

add_library(tokenyard_blas INTERFACE)
find_python_package(scipy_openblas32 openblas_package)
if(openblas_package)
  target_include_directories(tokenyard_blas SYSTEM INTERFACE "${openblas_package}/include")
  target_link_libraries(tokenyard_blas INTERFACE "${openblas_package}/lib/libscipy_openblas.so")
  target_compile_definitions(tokenyard_blas INTERFACE TOKENYARD_SCIPY_OPENBLAS)
  file(GLOB openblas_files "${openblas_package}/lib/*.so*" "${openblas_package}-*.dist-info/licenses/*")
else()
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(openblas REQUIRED IMPORTED_TARGET openblas)
  target_link_libraries(tokenyard_blas INTERFACE PkgConfig::openblas)
endif()
