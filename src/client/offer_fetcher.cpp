#include "client/offer_fetcher.hpp"

#include "base/thread.hpp"
#include "client/recovery.hpp"

namespace dspark::client {

OfferFetcher::OfferFetcher(std::string_view endpoint, Duration attempt_timeout)
    : dialer_(endpoint, small_link_shape()),
      thread_(start_thread("dspark-spec", [this, attempt_timeout] { run(attempt_timeout); })) {}

OfferFetcher::Result OfferFetcher::wait_until(Time deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [this] { return result_.answered; });
  return result_;
}

void OfferFetcher::run(Duration attempt_timeout) {
  for (std::uint32_t attempts = 1;; ++attempts) {
    const Time began = Clock::now();
    const Result result = attempt(attempt_timeout);
    {
      const std::lock_guard lock(mutex_);
      result_ = result;
    }
    changed_.notify_all();
    if (result.answered || cancel_.wait_until(began + Recovery::backoff(attempts))) return;
  }
}

OfferFetcher::Result OfferFetcher::attempt(Duration timeout) try {
  const transport::Dialed dialed = dialer_.dial(timeout, cancel_.fd());
  auto offer = ask_offer(*dialed.link, {Clock::now() + timeout, cancel_.fd()});
  const char* detail = offer ? "" : "this worker cannot tell its spec; upgrade it, or give the client the whole spec";
  return {true, std::move(offer), detail};
} catch (const std::exception& error) {
  return {.detail = error.what()};
}

}  // namespace dspark::client
