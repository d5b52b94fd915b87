find_package(benchmark CONFIG REQUIRED)

dspark_add_folders()
