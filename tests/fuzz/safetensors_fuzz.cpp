// Whatever a file claims, the parser refuses it or lists tensors that cover its data exactly once.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "drafter/checkpoint/safetensors.hpp"
#include "dspark/error.hpp"
#include "fuzz.hpp"

namespace {

/// The number in a type's name, such as BF16 or F8_E4M3, is its width.
double element_bytes(const std::string& dtype) {
  return dtype == "BOOL" ? 1 : std::stoi(dtype.substr(dtype.find_first_of("0123456789"))) / 8.0;
}

void check(dspark::Bytes file) {
  const std::size_t start = dspark::checkpoint::data_offset(file, file.size());
  REQUIRE(start >= 8 && start <= file.size());
  std::vector<int> owners(file.size() - start);
  for (const auto& [name, tensor] : dspark::checkpoint::parse_safetensors(file.first(start), file.size())) {
    REQUIRE(tensor.offset >= start && tensor.bytes <= file.size() && tensor.offset <= file.size() - tensor.bytes);
    for (std::size_t i = 0; i < tensor.bytes; ++i) ++owners[tensor.offset - start + i];

    // In floating point, where a product that the parser let wrap would show.
    double bytes = element_bytes(tensor.dtype);
    for (const std::uint64_t extent : tensor.shape) bytes *= static_cast<double>(extent);
    REQUIRE(bytes == static_cast<double>(tensor.bytes));
  }
  REQUIRE(std::all_of(owners.begin(), owners.end(), [](int count) { return count == 1; }));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const dspark::Bytes file = std::as_bytes(std::span(data, size));
  try {
    check(file);
  } catch (const dspark::ConfigError& refusal) {
    REQUIRE(*refusal.what() != '\0');
  }
  return 0;
}
