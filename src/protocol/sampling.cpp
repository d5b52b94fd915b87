#include "protocol/sampling.hpp"

#include <Random123/philox.h>
#include <sodium/crypto_generichash_blake2b.h>

#include <array>
#include <bit>

namespace dspark::protocol {
namespace {

constexpr std::uint32_t low(std::uint64_t value) { return static_cast<std::uint32_t>(value); }
constexpr std::uint32_t high(std::uint64_t value) { return static_cast<std::uint32_t>(value >> 32); }

}  // namespace

std::uint64_t sampling_key(std::uint32_t session, std::uint32_t slot, std::uint32_t generation, std::int64_t seed) {
  static constexpr std::array<unsigned char, crypto_generichash_blake2b_PERSONALBYTES> kPersonal = {"PP3-draft-v1"};
  const auto seed_bits = static_cast<std::uint64_t>(seed);
  const auto input = std::bit_cast<std::array<unsigned char, 20>>(
      std::array{session, slot, generation, low(seed_bits), high(seed_bits)});
  std::array<unsigned char, 8> digest{};
  crypto_generichash_blake2b_salt_personal(digest.data(), digest.size(), input.data(), input.size(), nullptr, 0,
                                           nullptr, kPersonal.data());
  return std::bit_cast<std::uint64_t>(digest);
}

std::uint32_t ticket(const Draw& draw) {
  constexpr std::uint32_t kDomain = 0x50503301;
  const auto position = static_cast<std::uint64_t>(draw.position);
  const philox4x32_ctr_t counter = {{low(draw.step_id), high(draw.step_id), low(position), high(position) ^ kDomain}};
  const philox4x32_key_t key = {{low(draw.key), high(draw.key)}};
  return philox4x32_R(10, counter, key).v[0] % kTotalCount;
}

}  // namespace dspark::protocol
