#include "drafter/checkpoint/safetensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "drafter/checkpoint/json.hpp"
#include "dspark/error.hpp"

namespace dspark::checkpoint {
namespace {

/// The number in a type's name, such as BF16, F8_E4M3 or F4, is its width. A target may hold tensors of any type.
std::uint64_t element_bits(const std::string& name, const std::string& dtype) {
  if (dtype == "BOOL") return 8;
  std::uint8_t bits = 0;
  const std::size_t first_digit = std::min(dtype.find_first_of("0123456789"), dtype.size());
  std::from_chars(dtype.data() + first_digit, dtype.data() + dtype.size(), bits);
  if (bits == 0) throw ConfigError(fmt::format("tensor {} has the unknown type {}", name, dtype));
  return bits;
}

std::vector<std::uint64_t> whole_numbers(const std::string& name, const Json& entry, const char* key) {
  const Json& list = member(entry, key);
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), std::mem_fn(&Json::is_number_unsigned))) {
    throw ConfigError(fmt::format("the {} of tensor {} is not a list of whole numbers", key, name));
  }
  return list.get<std::vector<std::uint64_t>>();
}

StoredTensor locate(const std::string& name, const Json& entry, std::uint64_t data_bytes) {
  const Json& dtype = member(entry, "dtype");
  if (!dtype.is_string()) throw ConfigError(fmt::format("tensor {} has no dtype", name));
  StoredTensor tensor{dtype.get<std::string>(), whole_numbers(name, entry, "shape")};

  const std::vector<std::uint64_t> offsets = whole_numbers(name, entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    throw ConfigError(fmt::format("the data_offsets of tensor {} are not a start and an end", name));
  }
  if (offsets[1] > data_bytes) {
    throw ConfigError(
        fmt::format("it is cut off: tensor {} ends at byte {} of {}; fetch it again", name, offsets[1], data_bytes));
  }
  tensor.offset = offsets[0];
  tensor.bytes = offsets[1] - offsets[0];

  std::uint64_t needed = element_bits(name, tensor.dtype);
  bool overflow = false;
  for (const std::uint64_t extent : tensor.shape) overflow |= __builtin_mul_overflow(needed, extent, &needed);
  if (overflow || needed != 8 * tensor.bytes) {
    throw ConfigError(fmt::format("tensor {} has {} bytes, which does not fit {} [{}]", name, tensor.bytes,
                                  tensor.dtype, fmt::join(tensor.shape, ", ")));
  }
  return tensor;
}

void require_exact_cover(const TensorTable& tensors, std::uint64_t data_bytes) {
  std::vector<const TensorTable::value_type*> in_order;
  for (const auto& named : tensors) {
    if (named.second.bytes > 0) in_order.push_back(&named);
  }
  std::ranges::sort(in_order, {}, [](const auto* named) { return named->second.offset; });
  std::uint64_t covered = 0;
  for (const auto* named : in_order) {
    if (named->second.offset != covered) {
      throw ConfigError(fmt::format("tensor {} overlaps the one before it or leaves a gap", named->first));
    }
    covered += named->second.bytes;
  }
  if (covered != data_bytes) throw ConfigError(fmt::format("{} bytes follow the last tensor", data_bytes - covered));
}

}  // namespace

std::size_t data_offset(Bytes start, std::uint64_t file_bytes) {
  if (start.size() < kHeaderOffset) throw ConfigError("it is cut off before its header; fetch it again");
  const std::string_view magic(reinterpret_cast<const char*>(start.data()), 4);
  if (magic == "GGUF") throw ConfigError("it is in GGUF, whatever its name; fetch the safetensors original");
  if (magic == "PK\3\4") throw ConfigError("it is a pickle, which is never loaded; convert it to safetensors");
  const auto header_bytes = load<std::uint64_t>(start);
  if (header_bytes > std::min<std::uint64_t>(file_bytes - kHeaderOffset, kMaxJsonBytes)) {
    throw ConfigError(
        fmt::format("it is cut off or damaged: its header claims {} bytes; fetch it again", header_bytes));
  }
  return kHeaderOffset + header_bytes;
}

TensorTable parse_safetensors(Bytes start, std::uint64_t file_bytes) {
  const std::string_view text(reinterpret_cast<const char*>(start.data()), start.size());
  const Json header = parse_object(text.substr(kHeaderOffset), "its header");
  const std::uint64_t data_bytes = file_bytes - start.size();
  TensorTable tensors;
  for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
    if (name != "__metadata__") tensors.emplace(name, locate(name, entry, data_bytes));
  }
  require_exact_cover(tensors, data_bytes);
  for (auto& [name, tensor] : tensors) tensor.offset += start.size();
  return tensors;
}

std::map<std::string, std::string> parse_shard_index(std::string_view text) {
  const Json index = parse_object(text, "it");
  const Json& weight_map = member(index, "weight_map");
  if (!weight_map.is_object()) throw ConfigError("it has no weight_map");
  std::map<std::string, std::string> shards;
  for (const auto& [tensor, shard] : weight_map.get_ref<const Json::object_t&>()) {
    const std::string name = text_of(shard);
    if (name.empty() || name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      throw ConfigError(
          fmt::format("weight_map must map each tensor to a file in the same folder, not {}", shard.dump()));
    }
    shards.emplace(tensor, name);
  }
  return shards;
}

}  // namespace dspark::checkpoint
