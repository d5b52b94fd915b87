#include "client/offer_fetcher.hpp"

#include "base/thread.hpp"
#include "client/pool.hpp"
#include "client/recovery.hpp"

namespace dspark::client {

OfferFetcher::OfferFetcher(std::string_view endpoints, const std::string& key_file, Duration attempt_timeout,
                           Objection objection)
    : objection_(std::move(objection)),
      network_(endpoints, key_file, small_link_shape(), cancel_.fd()),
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
    const Duration pause = result.answered ? Pool::kMismatchRetry : Recovery::backoff(attempts);
    if (result.offer || cancel_.wait_until(began + pause)) return;
  }
}

OfferFetcher::Result OfferFetcher::attempt(Duration timeout) {
  Result result;
  for (const std::string& endpoint : network_.find_workers()) {
    Result next = ask(endpoint, timeout);
    if (next.offer) return next;
    if (!result.answered) result = std::move(next);
  }
  return result;
}

OfferFetcher::Result OfferFetcher::ask(const std::string& endpoint, Duration timeout) try {
  const transport::Dialed dialed = network_.dial(endpoint, timeout);
  auto offer = ask_offer(*dialed.link, {Clock::now() + timeout, cancel_.fd()});
  if (!offer) return {true, {}, "this worker cannot tell its spec; upgrade it, or give the client the whole spec"};
  if (std::string why = objection_ ? objection_(*offer) : ""; !why.empty()) return {true, {}, std::move(why)};
  return {true, std::move(offer), ""};
} catch (const std::exception& error) {
  return {.detail = error.what()};
}

}  // namespace dspark::client
