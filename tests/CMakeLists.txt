add_subdirectory(support)
add_subdirectory(unit)
add_subdirectory(kernels)
add_subdirectory(integration)
