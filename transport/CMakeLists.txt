dspark_library(dspark_transport
  SOURCES
    media.cpp
    wire/address.cpp wire/endpoint.cpp wire/ofl.cpp wire/socket.cpp
    server/admission.cpp server/greeting.cpp server/network_transport.cpp server/poller.cpp
    client/dialer.cpp client/handshake.cpp client/link.cpp
  LINKS dspark_base)

# Each medium adds its own sources.
dspark_add_folders()
