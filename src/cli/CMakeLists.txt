find_package(CLI11 2 CONFIG REQUIRED)
pkg_check_modules(systemd REQUIRED IMPORTED_TARGET libsystemd)

dspark_program(dsparkd
  SOURCES
    main.cpp config_file.cpp flags.cpp spec_options.cpp
    serve.cpp drafter_choice.cpp inject_option.cpp
    tool_command.cpp probe.cpp bench.cpp hammer.cpp
    doctor.cpp
  LINKS dspark_child dspark_native dspark_ops dspark_tools CLI11::CLI11 PkgConfig::systemd)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS DSPARK_VERSION="${PROJECT_VERSION}")
