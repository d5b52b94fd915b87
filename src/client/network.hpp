#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/messages.hpp"
#include "transport/client/dialer.hpp"

namespace dspark::client {

/// How a client finds and reaches workers.
class Network {
 public:
  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  /// The endpoints that there are now. Never empty.
  virtual std::vector<std::string> find_workers() = 0;
  /// Every earlier link must have been destroyed. Throws std::runtime_error with the cause.
  virtual transport::Dialed dial(const std::string& endpoint, MessageLimits limits, Duration timeout) = 0;
};

class RealNetwork final : public Network {
 public:
  /// Dialing ends early once `cancel_fd` is readable. Throws ConfigError for a bad endpoint or key file.
  RealNetwork(std::string_view endpoints, const std::string& key_file, int cancel_fd)
      : listed_(transport::split_endpoints(endpoints)), key_(transport::Key::load(key_file)), cancel_fd_(cancel_fd) {}

  /// For the links that are dialed from now on. Until it is called, they carry no rows.
  void set_shape(const transport::LinkShape& shape) {
    shape_ = shape;
    dialer_.reset();
  }

  std::vector<std::string> find_workers() override {
    std::vector<std::string> workers;
    for (const std::string& each : listed_) std::ranges::copy(transport::expand_endpoint(each), back_inserter(workers));
    return workers;
  }

  transport::Dialed dial(const std::string& endpoint, MessageLimits limits, Duration timeout) override {
    // A dialer may have registered all the rows with a device, so only the last worker's is kept.
    if (std::exchange(shape_.limits, limits) != limits || !dialer_ || dialed_ != endpoint)
      dialer_.emplace(dialed_ = endpoint, shape_, key_);
    return dialer_->dial(timeout, cancel_fd_);
  }

 private:
  std::vector<std::string> listed_;
  std::shared_ptr<const transport::Key> key_;
  transport::LinkShape shape_ = small_link_shape();
  int cancel_fd_;
  std::string dialed_;
  std::optional<transport::Dialer> dialer_;
};

}  // namespace dspark::client
