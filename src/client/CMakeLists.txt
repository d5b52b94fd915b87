dspark_library(dspark_client
  SOURCES client.cpp connector.cpp driver.cpp round_book.cpp slots.cpp thread_courier.cpp
  LINKS dspark_protocol dspark_transport)
