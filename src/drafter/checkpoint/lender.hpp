#pragma once

#include <string>

#include "drafter/checkpoint/config.hpp"
#include "drafter/checkpoint/folder.hpp"

namespace dspark::checkpoint {

/// Finds the embedding and output tables that a drafter borrows, in the files of its target model.
class Lender {
 public:
  /// Throws ConfigError, here and below.
  Lender(const std::string& source, Download download);

  /// `table` is `kEmbedding` or `kOutputTable`. Also gives the model any factor that goes with the table.
  Located lend(const std::string& table, Config& drafter);
  /// At the top of the config, or else in its text model's part.
  [[nodiscard]] const Json& setting(const char* key) const;

 private:
  std::string find(const std::string& table, const Config& drafter);

  Folder folder_;
  Json config_;
};

}  // namespace dspark::checkpoint
