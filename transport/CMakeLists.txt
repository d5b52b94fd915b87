find_package(OpenSSL 1.1.1 REQUIRED COMPONENTS SSL)

dspark_library(dspark_transport
  SOURCES
    media.cpp
    wire/address.cpp wire/endpoint.cpp wire/key_file.cpp wire/ofl.cpp wire/socket.cpp wire/tls.cpp
    server/admission.cpp server/framer.cpp server/greeting.cpp server/network_transport.cpp server/poller.cpp
    client/dialer.cpp client/handshake.cpp client/link.cpp
  LINKS dspark_base OpenSSL::SSL PkgConfig::sodium)

# Each medium adds its own sources.
dspark_add_folders()
