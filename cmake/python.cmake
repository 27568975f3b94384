# The extension module, with OpenBLAS and the NVSHMEM plug-in beside it.
find_package(nanobind CONFIG REQUIRED)
file(GLOB binding CONFIGURE_DEPENDS python/binding/*.cc)
nanobind_add_module(_C STABLE_ABI NB_SUPPRESS_WARNINGS ${binding})
target_link_libraries(_C PRIVATE tokenyard)
# The static CUDA runtime must not meet PyTorch's.
target_link_options(_C PRIVATE -Wl,--exclude-libs,ALL)
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _C LIBRARY DESTINATION tokenyard)
if(TARGET tokenyard_nvshmem)
  set_target_properties(tokenyard_nvshmem PROPERTIES INSTALL_RPATH "$ORIGIN/../../nvidia/nvshmem/lib")
  install(TARGETS tokenyard_nvshmem LIBRARY DESTINATION tokenyard/lib)
  install(FILES ${nvshmem_licence} DESTINATION tokenyard/lib/nvshmem)
endif()

if(openblas_package)
  install(FILES ${openblas_files} DESTINATION tokenyard/lib)
endif()
