#pragma once

namespace slantile {

/// A callable passed down the stack without allocating. It must not outlive its target.
template <class Signature>
class FunctionRef;

template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <class Callable>
  FunctionRef(const Callable& callable)
      : target_(&callable), call_([](const void* target, Args... args) -> Result {
          return (*static_cast<const Callable*>(target))(args...);
        }) {}

  Result operator()(Args... args) const { return call_(target_, args...); }

 private:
  const void* target_;
  Result (*call_)(const void*, Args...);
};

}  // namespace slantile
