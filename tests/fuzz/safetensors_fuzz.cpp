// Whatever a file claims, the parser refuses it or lists tensors that cover its data exactly once.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "drafter/native/safetensors.hpp"
#include "dspark/error.hpp"
#include "fuzz.hpp"

namespace {

/// The number in a type's name, such as BF16 or F8_E4M3, is its width.
double element_bytes(const std::string& dtype) {
  return dtype == "BOOL" ? 1 : std::stod(dtype.substr(dtype.find_first_of("123456789"))) / 8;
}

void check(dspark::Bytes file, const dspark::native::TensorTable& tensors) {
  const std::uint64_t data_offset = 8 + dspark::load<std::uint64_t>(file);
  REQUIRE(data_offset >= 8 && data_offset <= file.size());
  const dspark::Bytes data = file.subspan(data_offset);
  std::vector<int> owners(data.size());
  for (const auto& [name, tensor] : tensors) {
    REQUIRE(tensor.bytes.data() >= data.data() && tensor.bytes.size() <= data.size());
    const auto offset = static_cast<std::size_t>(tensor.bytes.data() - data.data());
    REQUIRE(offset <= data.size() - tensor.bytes.size());
    for (std::size_t i = 0; i < tensor.bytes.size(); ++i) ++owners[offset + i];

    // In floating point, where a product that the parser let wrap would show.
    double bytes = element_bytes(tensor.dtype);
    for (const std::uint64_t extent : tensor.shape) bytes *= static_cast<double>(extent);
    REQUIRE(bytes == static_cast<double>(tensor.bytes.size()));
  }
  REQUIRE(std::all_of(owners.begin(), owners.end(), [](int count) { return count == 1; }));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const dspark::Bytes file = std::as_bytes(std::span(data, size));
  try {
    check(file, dspark::native::parse_safetensors(file));
  } catch (const dspark::ConfigError& refusal) {
    REQUIRE(*refusal.what() != '\0');
  }
  return 0;
}
