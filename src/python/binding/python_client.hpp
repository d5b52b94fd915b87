#pragma once

#include <array>
#include <mutex>

#include "dspark/client.hpp"
#include "python/binding/binding.hpp"

namespace dspark::python {

inline constexpr std::size_t kOutcomeCount = static_cast<std::size_t>(Outcome::disabled) + 1;

class PythonClient {
 public:
  /// The sole use of the client, which the GIL cannot guard because waiting gives it up.
  class Turn {
   public:
    explicit Turn(PythonClient& owner) : owner_(&owner), lock_(owner.mutex_, std::try_to_lock) {
      if (!lock_) throw UsageError("another thread is using this client; use it from one thread at a time");
    }

    void require_open() const {
      if (!owner_->client_) throw UsageError("the client is closed");
    }
    Client& operator*() const {
      require_open();
      return *owner_->client_;
    }
    Client* operator->() const { return &**this; }

   private:
    PythonClient* owner_;
    std::unique_lock<std::mutex> lock_;
  };

  explicit PythonClient(const nb::kwargs& given);
  void close();

  /// These three need the GIL.
  void count(std::size_t outcome, std::uint64_t asks) { outcome_counts_.at(outcome) += asks; }
  void count(const Round& round) {
    for (const Drafts& drafts : round.drafts) count(static_cast<std::size_t>(drafts.outcome), 1);
  }
  [[nodiscard]] const auto& outcome_counts() const { return outcome_counts_; }

  /// The one that Python was last told of.
  std::shared_ptr<const Projection> last_projection;

 private:
  std::mutex mutex_;
  std::unique_ptr<Client> client_;
  std::array<std::uint64_t, kOutcomeCount> outcome_counts_{};
};

/// None if it is the same as `last`, which it then becomes. Otherwise a tuple: empty for whole rows, or its fields.
nb::object projection_if_new(const std::shared_ptr<const Projection>& projection,
                             std::shared_ptr<const Projection>& last);

/// The methods that take and give arrays.
void bind_batches(nb::class_<PythonClient>& type);

}  // namespace dspark::python
