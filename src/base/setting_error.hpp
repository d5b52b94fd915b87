#pragma once

#include <string>
#include <vector>

#include "dspark/error.hpp"

namespace dspark {

/// A ConfigError that says which settings to look at, such as "max_rows". The library does not know how its caller was
/// given them, so it is the command-line program that adds the flags to the message.
class SettingError : public ConfigError {
 public:
  SettingError(std::vector<std::string> settings, const std::string& message)
      : ConfigError(message), settings_(std::move(settings)) {}

  [[nodiscard]] const std::vector<std::string>& settings() const { return settings_; }

 private:
  std::vector<std::string> settings_;
};

}  // namespace dspark
