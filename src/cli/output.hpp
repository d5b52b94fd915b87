// All that the program prints, but for the log. It may quote files and peers, so nothing reaches the terminal raw.
#pragma once

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/text.hpp"

namespace dspark::cli {

inline void print(std::string_view text) { std::cout << terminal_safe(text) << std::flush; }

/// One line of ASCII.
inline void print_json(const nlohmann::ordered_json& value) {
  print(value.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace) + '\n');
}

inline void print_error(std::string_view message) { std::cerr << "dsparkd: " << terminal_safe(message, "  ") << '\n'; }

}  // namespace dspark::cli
