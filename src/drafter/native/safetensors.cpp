#include "drafter/native/safetensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "drafter/native/json.hpp"
#include "dspark/error.hpp"

namespace dspark::native {
namespace {

std::uint64_t element_bytes(const std::string& name, const std::string& dtype) {
  static constexpr std::array<std::pair<std::string_view, std::uint64_t>, 15> kTypes = {{
      {"BOOL", 1},
      {"U8", 1},
      {"I8", 1},
      {"F8_E4M3", 1},
      {"F8_E5M2", 1},  //
      {"U16", 2},
      {"I16", 2},
      {"F16", 2},
      {"BF16", 2},  //
      {"U32", 4},
      {"I32", 4},
      {"F32", 4},  //
      {"U64", 8},
      {"I64", 8},
      {"F64", 8},
  }};
  for (const auto& [known, bytes] : kTypes) {
    if (known == dtype) return bytes;
  }
  throw ConfigError(fmt::format("tensor {} has the unknown type {}", name, dtype));
}

std::vector<std::uint64_t> whole_numbers(const std::string& name, const Json& entry, const char* key) {
  const Json& list = member(entry, key);
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), std::mem_fn(&Json::is_number_unsigned))) {
    throw ConfigError(fmt::format("the {} of tensor {} is not a list of whole numbers", key, name));
  }
  return list.get<std::vector<std::uint64_t>>();
}

StoredTensor locate(const std::string& name, const Json& entry, Bytes data) {
  const Json& dtype = member(entry, "dtype");
  if (!dtype.is_string()) throw ConfigError(fmt::format("tensor {} has no dtype", name));
  StoredTensor tensor{dtype.get<std::string>(), whole_numbers(name, entry, "shape"), {}};

  const std::vector<std::uint64_t> offsets = whole_numbers(name, entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    throw ConfigError(fmt::format("the data_offsets of tensor {} are not a start and an end", name));
  }
  if (offsets[1] > data.size()) {
    throw ConfigError(
        fmt::format("it is cut off: tensor {} ends at byte {} of {}; fetch it again", name, offsets[1], data.size()));
  }
  tensor.bytes = data.subspan(offsets[0], offsets[1] - offsets[0]);

  std::uint64_t needed = element_bytes(name, tensor.dtype);
  bool overflow = false;
  for (const std::uint64_t extent : tensor.shape) overflow |= __builtin_mul_overflow(needed, extent, &needed);
  if (overflow || needed != tensor.bytes.size()) {
    throw ConfigError(fmt::format("tensor {} has {} bytes, which does not fit {} [{}]", name, tensor.bytes.size(),
                                  tensor.dtype, fmt::join(tensor.shape, ", ")));
  }
  return tensor;
}

void require_exact_cover(const TensorTable& tensors, Bytes data) {
  std::vector<const TensorTable::value_type*> in_order;
  for (const auto& named : tensors) {
    if (!named.second.bytes.empty()) in_order.push_back(&named);
  }
  std::sort(in_order.begin(), in_order.end(),
            [](const auto* a, const auto* b) { return a->second.bytes.data() < b->second.bytes.data(); });
  std::size_t covered = 0;
  for (const auto* named : in_order) {
    if (named->second.bytes.data() != data.data() + covered) {
      throw ConfigError(fmt::format("tensor {} overlaps the one before it or leaves a gap", named->first));
    }
    covered += named->second.bytes.size();
  }
  if (covered != data.size()) throw ConfigError(fmt::format("{} bytes follow the last tensor", data.size() - covered));
}

}  // namespace

TensorTable parse_safetensors(Bytes file) {
  if (file.size() < sizeof(std::uint64_t)) throw ConfigError("it is cut off before its header; fetch it again");
  const auto header_bytes = load<std::uint64_t>(file);
  const Bytes rest = file.subspan(sizeof header_bytes);
  if (header_bytes > rest.size()) {
    throw ConfigError(
        fmt::format("it is cut off or damaged: its header claims {} bytes; fetch it again", header_bytes));
  }

  const Json header = parse_object({reinterpret_cast<const char*>(rest.data()), header_bytes}, "its header");
  const Bytes data = rest.subspan(header_bytes);
  TensorTable tensors;
  for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
    if (name != "__metadata__") tensors.emplace(name, locate(name, entry, data));
  }
  require_exact_cover(tensors, data);
  return tensors;
}

std::set<std::string> parse_shard_index(std::string_view text) {
  const Json index = parse_object(text, "it");
  const Json& weight_map = member(index, "weight_map");
  if (!weight_map.is_object()) throw ConfigError("it has no weight_map");
  std::set<std::string> shards;
  for (const Json& shard : weight_map) {
    const std::string name = shard.is_string() ? shard.get<std::string>() : "";
    if (name.empty() || name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      throw ConfigError(
          fmt::format("weight_map must map each tensor to a file in the same folder, not {}", shard.dump()));
    }
    shards.insert(name);
  }
  return shards;
}

}  // namespace dspark::native
