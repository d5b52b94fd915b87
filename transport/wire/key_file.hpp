#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dspark::transport {

using Secret = std::vector<unsigned char>;

/// One line of hex, or two while the key is rotated. Throws ConfigError, which never quotes the text.
std::vector<Secret> parse_key_file(std::string_view text);
std::vector<Secret> read_key_file(const std::string& path);

}  // namespace dspark::transport
