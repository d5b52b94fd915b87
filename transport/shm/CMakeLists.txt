target_sources(dspark_transport PRIVATE medium.cpp pipe.cpp setup.cpp shm_connection.cpp shm_link.cpp)
