dspark_test(protocol_test SOURCES codec_test.cpp window_test.cpp LINKS dspark_protocol)
