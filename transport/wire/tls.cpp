#include "transport/wire/tls.hpp"

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <stdexcept>

#include "dspark/error.hpp"
#include "transport/wire/key_file.hpp"

namespace dspark::transport {
namespace {

using Derived = Key::Derived;

constexpr const char* kCipherName = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kCipherId = {0x13, 0x01};

int fd_of(BIO* bio) { return static_cast<int>(reinterpret_cast<std::intptr_t>(BIO_get_data(bio))); }

int bytes_or_retry(BIO* bio, ssize_t result, int direction) {
  BIO_clear_retry_flags(bio);
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) BIO_set_flags(bio, direction | BIO_FLAGS_SHOULD_RETRY);
  return static_cast<int>(result);
}

/// OpenSSL's own would wait on a blocking socket, and raise SIGPIPE in the host program.
const BIO_METHOD* socket_method() {
  static const BIO_METHOD* const kMethod = [] {
    BIO_METHOD* method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "dspark socket");
    BIO_meth_set_read(method, [](BIO* bio, char* into, int size) {
      return bytes_or_retry(bio, ::recv(fd_of(bio), into, static_cast<std::size_t>(size), MSG_DONTWAIT),
                            BIO_FLAGS_READ);
    });
    BIO_meth_set_write(method, [](BIO* bio, const char* from, int size) {
      const ssize_t sent = ::send(fd_of(bio), from, static_cast<std::size_t>(size), MSG_DONTWAIT | MSG_NOSIGNAL);
      return bytes_or_retry(bio, sent, BIO_FLAGS_WRITE);
    });
    BIO_meth_set_ctrl(method, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
    return method;
  }();
  return kMethod;
}

SSL_SESSION* session_for(SSL* ssl, const Derived& secret) {
  SSL_SESSION* session = SSL_SESSION_new();
  if (session != nullptr && SSL_SESSION_set1_master_key(session, secret.key.data(), secret.key.size()) == 1 &&
      SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, kCipherId.data())) == 1 &&
      SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
    return session;
  }
  SSL_SESSION_free(session);
  return nullptr;
}

int offer_secret(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity, std::size_t* size,
                 SSL_SESSION** session) {
  const auto& secret = *static_cast<const Derived*>(SSL_get_app_data(ssl));
  *identity = secret.identity.data();
  *size = secret.identity.size();
  *session = session_for(ssl, secret);
  return *session != nullptr ? 1 : 0;
}

int find_secret(SSL* ssl, const unsigned char* identity, std::size_t size, SSL_SESSION** session) {
  *session = nullptr;
  for (const Derived& secret : *static_cast<const std::vector<Derived>*>(SSL_get_app_data(ssl))) {
    if (*session == nullptr && std::ranges::equal(secret.identity, std::span(identity, size))) {
      *session = session_for(ssl, secret);
    }
  }
  return *session != nullptr ? 1 : 0;
}

std::array<unsigned char, 32> derive(const Secret& secret, std::string_view label) {
  std::array<unsigned char, 32> derived{};
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(label.data()), label.size(), derived.data(), nullptr) == nullptr) {
    throw ConfigError("OpenSSL cannot compute HMAC-SHA-256 here; check its configuration");
  }
  return derived;
}

}  // namespace

void Tls::Free::operator()(SSL* ssl) const { SSL_free(ssl); }

bool Tls::would_block(int result) const {
  const int error = SSL_get_error(ssl_.get(), result);
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return true;
  ERR_clear_error();
  return false;
}

bool Tls::is_established() const {
  return SSL_is_init_finished(ssl_.get()) == 1 && SSL_session_reused(ssl_.get()) == 1;
}

Tls::Handshake Tls::shake_hands() {
  ERR_clear_error();
  const int result = SSL_do_handshake(ssl_.get());
  if (result == 1) return is_established() ? Handshake::done : Handshake::failed;
  if (!would_block(result)) return Handshake::failed;
  return SSL_want_write(ssl_.get()) ? Handshake::wants_write : Handshake::wants_read;
}

// Each call moves one record. Stopping early could leave bytes inside OpenSSL, where no poll would see them.
std::optional<std::size_t> Tls::receive_some(MutableBytes into) {
  // An error that the host program has left on this thread would be taken for ours.
  if (ERR_peek_error() != 0) ERR_clear_error();
  std::size_t done = 0;
  for (std::size_t moved = 0; done < into.size(); done += moved) {
    const int result = SSL_read_ex(ssl_.get(), &into[done], into.size() - done, &moved);
    if (result != 1) return would_block(result) || done > 0 ? std::optional(done) : std::nullopt;
  }
  return done;
}

std::optional<std::size_t> Tls::send_some(Bytes bytes) {
  if (ERR_peek_error() != 0) ERR_clear_error();
  std::size_t done = 0;
  for (std::size_t moved = 0; done < bytes.size(); done += moved) {
    // The update goes in front of data. Behind a message, it would reach an idle client and look like a hang-up.
    if (records_sent_ == records_per_key_) {
      if (SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) != 1) return {};
      records_sent_ = 0;
    }
    const int result = SSL_write_ex(ssl_.get(), &bytes[done], bytes.size() - done, &moved);
    if (result != 1) return would_block(result) ? std::optional(done) : std::nullopt;
    ++records_sent_;
  }
  return done;
}

std::shared_ptr<const Key> Key::load(const std::string& path) {
  return path.empty() ? nullptr : std::make_shared<const Key>(path);
}

Key::Key(const std::string& path, std::uint32_t records_per_key)
    : records_per_key_(records_per_key), context_(SSL_CTX_new(TLS_method()), SSL_CTX_free) {
  for (const Secret& secret : read_key_file(path)) {
    secrets_.push_back({derive(secret, "dsparkd tls key"), derive(secret, "dsparkd tls identity")});
  }
  SSL_CTX* context = context_.get();
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, kCipherName) != 1 || SSL_CTX_set_num_tickets(context, 0) != 1) {
    throw ConfigError("OpenSSL does not offer TLS 1.3 with AES-128-GCM here; check its configuration");
  }
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
}

Key::~Key() { OPENSSL_cleanse(secrets_.data(), secrets_.size() * sizeof(Derived)); }

SSL* Key::make_ssl(int fd, const void* secrets) const {
  SSL* ssl = SSL_new(context_.get());
  BIO* bio = ssl != nullptr ? BIO_new(socket_method()) : nullptr;
  if (bio == nullptr) {
    SSL_free(ssl);
    return nullptr;
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a BIO's only field for its owner is a pointer.
  BIO_set_data(bio, reinterpret_cast<void*>(static_cast<std::intptr_t>(fd)));
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl, bio, bio);
  SSL_set_ex_data(ssl, 0, const_cast<void*>(secrets));
  return ssl;
}

std::unique_ptr<Tls> Key::accept(int fd) const {
  SSL* ssl = make_ssl(fd, &secrets_);
  if (ssl == nullptr) return nullptr;
  SSL_set_psk_find_session_callback(ssl, find_secret);
  SSL_set_accept_state(ssl);
  return std::make_unique<Tls>(ssl, records_per_key_);
}

std::unique_ptr<Tls> Key::connect(int fd, std::size_t secret) const {
  SSL* ssl = make_ssl(fd, &secrets_.at(secret));
  if (ssl == nullptr) return nullptr;
  SSL_set_psk_use_session_callback(ssl, offer_secret);
  // No authority is trusted, so a worker that shows a certificate in place of the key fails.
  SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);
  SSL_set_connect_state(ssl);
  return std::make_unique<Tls>(ssl, records_per_key_);
}

void fill_with_random(MutableBytes bytes) {
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<int>(bytes.size())) != 1) {
    throw std::runtime_error("OpenSSL has no random bytes");
  }
}

bool secrets_equal(Bytes a, Bytes b) { return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0; }

}  // namespace dspark::transport
