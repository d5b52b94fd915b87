#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "drafter/native/config.hpp"
#include "drafter/native/mapped_file.hpp"
#include "drafter/native/safetensors.hpp"
#include "drafter/native/tensor.hpp"
#include "dspark/spec.hpp"

namespace dspark::native {

/// A folder in DeepSpec's format. Every refusal is a ConfigError that names the file at fault.
class Checkpoint {
 public:
  /// Reads the config and the headers, and no weights.
  explicit Checkpoint(std::filesystem::path directory);

  [[nodiscard]] const Config& config() const { return config_; }
  /// The protocol's digest of the files in use. Reads them all, and logs its progress if that takes a while.
  [[nodiscard]] Identity identity() const;

  /// Hands out a tensor, once, if it has the shape that the config calls for.
  Tensor take(const std::string& name, const Shape& shape);
  /// A tensor that nobody took means that the config describes another model.
  void require_all_taken() const;

 private:
  struct Located {
    std::string file;
    StoredTensor stored;
  };

  const MappedFile& map_file(const std::string& name);
  void add_tensors_of(const std::string& name);

  std::filesystem::path directory_;
  /// In the order of their names, as the identity needs them.
  std::map<std::string, std::shared_ptr<const MappedFile>> files_;
  std::map<std::string, Located> untaken_;
  Config config_;
};

}  // namespace dspark::native
