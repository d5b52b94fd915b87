// TLS 1.3 with a pre-shared key and an ephemeral exchange. The key authenticates both ends; there is no certificate.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.hpp"

struct ssl_st;
struct ssl_ctx_st;

namespace dspark::transport {

/// One end of a connection. No call waits, and only one thread may be in a call at a time.
class Tls {
 public:
  /// AES-GCM is safe for 2^24.5 records under one key (RFC 8446, section 5.5).
  static constexpr std::uint32_t kRecordsPerKey = 1 << 23;

  Tls(ssl_st* ssl, std::uint32_t records_per_key) : ssl_(ssl), records_per_key_(records_per_key) {}

  enum class Handshake { done, wants_read, wants_write, failed };
  /// For a client. A worker's end shakes hands as it receives.
  Handshake shake_hands();
  [[nodiscard]] bool is_established() const;

  /// They give the bytes moved, or nothing once the connection has ended. After a partial send, send the rest next.
  std::optional<std::size_t> receive_some(MutableBytes into);
  std::optional<std::size_t> send_some(Bytes bytes);

 private:
  struct Free {
    void operator()(ssl_st* ssl) const;
  };
  /// Whether the call that gave this result only has to be made again.
  [[nodiscard]] bool would_block(int result) const;

  std::unique_ptr<ssl_st, Free> ssl_;
  std::uint32_t records_per_key_;
  /// Under the present key. Each end updates the key that it sends with.
  std::uint32_t records_sent_ = 0;
};

/// The secrets of a key file. It must outlive the handshakes that it begins.
class Key {
 public:
  /// Null for an empty path. Throws ConfigError.
  static std::shared_ptr<const Key> load(const std::string& path);
  explicit Key(const std::string& path, std::uint32_t records_per_key = Tls::kRecordsPerKey);
  Key(const Key&) = delete;
  Key& operator=(const Key&) = delete;
  ~Key();

  [[nodiscard]] std::size_t secret_count() const { return secrets_.size(); }
  /// Both give null if there is no memory. A worker accepts any of the secrets, and a client offers one.
  [[nodiscard]] std::unique_ptr<Tls> accept(int fd) const;
  [[nodiscard]] std::unique_ptr<Tls> connect(int fd, std::size_t secret) const;

  /// What TLS is given of a secret: the key itself, and a name for it that travels in clear.
  struct Derived {
    std::array<unsigned char, 32> key{};
    std::array<unsigned char, 32> identity{};
  };

 private:
  [[nodiscard]] ssl_st* make_ssl(int fd, const void* secrets) const;

  std::uint32_t records_per_key_;
  std::vector<Derived> secrets_;
  std::unique_ptr<ssl_ctx_st, void (*)(ssl_ctx_st*)> context_;
};

/// From the system's generator of secrets.
void fill_with_random(MutableBytes bytes);
/// In a time that does not depend on where they differ. They are of one size.
bool secrets_equal(Bytes a, Bytes b);

}  // namespace dspark::transport
