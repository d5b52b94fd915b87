find_package(CLI11 2 CONFIG REQUIRED)

dspark_library(dspark_flags INTERNAL SOURCES config_file.cpp flags.cpp LINKS dspark_base)

dspark_program(dsparkd
  SOURCES
    main.cpp spec_options.cpp
    serve.cpp drafter_choice.cpp inject_option.cpp systemd.cpp
    tool_command.cpp probe.cpp bench.cpp hammer.cpp replay.cpp
    doctor.cpp inspect.cpp hub.cpp
  LINKS dspark_child dspark_flags dspark_native dspark_server dspark_tools CLI11::CLI11)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS DSPARK_VERSION="${PROJECT_VERSION}")
