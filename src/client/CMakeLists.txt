dspark_library(dspark_client
  SOURCES
    client.cpp driver.cpp
    # Slots and rounds
    pacer.cpp pending_round.cpp row_shares.cpp slots.cpp slow_round.cpp
    # Getting and keeping a worker
    background_thread.cpp connector.cpp fetched_projection.cpp messages.cpp
    pool.cpp recovery.cpp session.cpp
  LINKS dspark_protocol dspark_transport)
