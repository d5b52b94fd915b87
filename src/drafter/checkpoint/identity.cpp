#include "drafter/checkpoint/identity.hpp"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "base/log.hpp"
#include "base/setting_error.hpp"
#include "base/text.hpp"

namespace dspark::checkpoint {
namespace {

constexpr std::size_t kPieceBytes = 1U << 20;

/// OpenSSL's, since it uses the CPU's SHA instructions.
class Sha256 {
 public:
  Sha256() { check(context_ && EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) == 1); }

  void add(Bytes bytes) { check(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1); }
  Identity finish() {
    Identity digest{};
    check(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr) == 1);
    return digest;
  }

 private:
  static void check(bool worked) {
    if (!worked) throw SettingError({"identity"}, "OpenSSL cannot compute SHA-256 here; give the identity");
  }

  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

/// Says how far hashing has come after every 256 MiB, so a small checkpoint says nothing.
class Progress {
 public:
  explicit Progress(std::size_t total_bytes) : total_bytes_(total_bytes) {}

  void advance(std::size_t bytes) {
    constexpr std::size_t kStepBytes = std::size_t{256} << 20;
    const std::size_t before = std::exchange(done_bytes_, done_bytes_ + bytes);
    if (before / kStepBytes == done_bytes_ / kStepBytes) return;
    log::info("hashing the checkpoint for its identity: {} % of {} (giving one skips this)",
              100 * done_bytes_ / total_bytes_, mib_text(total_bytes_));
  }

 private:
  std::size_t total_bytes_;
  std::size_t done_bytes_ = 0;
};

}  // namespace

Identity digest(std::span<const Extent> extents) {
  std::size_t total_bytes = 0;
  for (const Extent& extent : extents) total_bytes += extent.bytes;
  Progress progress(total_bytes);

  std::vector<std::byte> buffer(kPieceBytes);
  Sha256 listing;
  for (const Extent& extent : extents) {
    Sha256 content;
    for (std::uint64_t done = 0; done < extent.bytes; done += kPieceBytes) {
      const MutableBytes piece = std::span(buffer).first(std::min<std::uint64_t>(kPieceBytes, extent.bytes - done));
      extent.file->read(extent.offset + done, piece);
      content.add(piece);
      progress.advance(piece.size());
    }
    const std::string line = fmt::format("{} {}\n", extent.name, to_hex(content.finish()));
    listing.add(std::as_bytes(std::span(line)));
  }
  return listing.finish();
}

}  // namespace dspark::checkpoint
