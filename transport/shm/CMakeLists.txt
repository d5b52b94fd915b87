target_sources(dspark_transport PRIVATE courier.cpp medium.cpp pipe.cpp setup.cpp shm_connection.cpp shm_link.cpp)
