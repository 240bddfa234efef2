// The C API as C++11 classes, which throw tactica_MODEL::Error. The C header describes each call.
#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "tactica_MODEL.h"

namespace tactica_MODEL {

using Shape = std::vector<int64_t>;

struct Error : std::runtime_error {
  Error(tactica_status code, const std::string &message) : std::runtime_error(message), status(code) {}
  tactica_status status;
};

namespace detail {

inline void check(tactica_status status) {
  if (status) throw Error(status, tactica_MODEL_last_error());
}

inline std::vector<tactica_tensor> listed(const tactica_tensor *(*at)(int)) {
  std::vector<tactica_tensor> found;
  while (const tactica_tensor *one = at(static_cast<int>(found.size()))) found.push_back(*one);
  return found;
}

}  // namespace detail

class Context {
 public:
  void set_input_shape(const std::string &name, const Shape &dims) {
    tactica_shape shape = {static_cast<int>(dims.size()), {}};
    std::copy_n(dims.begin(), std::min<size_t>(dims.size(), TACTICA_MAX_RANK), shape.dims);
    detail::check(tactica_MODEL_set_input_shape(get(), name.c_str(), &shape));
  }
  void set_input_address(const std::string &name, const void *address, size_t bytes) {
    detail::check(tactica_MODEL_set_input_address(get(), name.c_str(), address, bytes));
  }
  void set_output_address(const std::string &name, void *address, size_t bytes) {
    detail::check(tactica_MODEL_set_output_address(get(), name.c_str(), address, bytes));
  }
  Shape output_shape(const std::string &name) {
    tactica_shape shape;
    detail::check(tactica_MODEL_output_shape(get(), name.c_str(), &shape));
    return Shape(shape.dims, shape.dims + shape.rank);
  }
  void enqueue(void *stream = nullptr) { detail::check(tactica_MODEL_enqueue(get(), stream)); }
  void synchronize() { detail::check(tactica_MODEL_synchronize(get())); }
  void reset() { detail::check(tactica_MODEL_reset(get())); }
  Shape result_shape(const std::string &name) {
    tactica_shape shape;
    detail::check(tactica_MODEL_result(get(), name.c_str(), &shape, nullptr));
    return Shape(shape.dims, shape.dims + shape.rank);
  }
  const void *result_address(const std::string &name) {
    const void *address;
    detail::check(tactica_MODEL_result(get(), name.c_str(), nullptr, &address));
    return address;
  }
  template <class T>
  void upload(const std::string &name, const std::vector<T> &values) {
    check_itemsize(tactica_MODEL_input, name, sizeof(T));
    detail::check(tactica_MODEL_upload(get(), name.c_str(), values.data(), values.size() * sizeof(T)));
  }
  template <class T>
  std::vector<T> download(const std::string &name) {
    check_itemsize(tactica_MODEL_output, name, sizeof(T));
    size_t count = 1;
    for (int64_t dim : result_shape(name)) count *= static_cast<size_t>(dim);
    std::vector<T> values(count);
    detail::check(tactica_MODEL_download(get(), name.c_str(), values.data(), count * sizeof(T)));
    return values;
  }
  std::string last_warning() const { return tactica_MODEL_last_warning(get()); }
  tactica_MODEL_context *get() const { return context_.get(); }

 private:
  friend class Engine;
  explicit Context(const std::shared_ptr<tactica_MODEL_engine> &engine) {
    tactica_MODEL_context *made;
    detail::check(tactica_MODEL_create_context(engine.get(), &made));
    context_ = Owner(made, Destroy{engine});
  }
  static void check_itemsize(const tactica_tensor *(*at)(int), const std::string &name, size_t itemsize) {
    for (const tactica_tensor &one : detail::listed(at))
      if (name == one.name && itemsize != static_cast<size_t>(one.itemsize))
        throw Error(TACTICA_BAD_ARGUMENT, "'" + name + "' is " + one.dtype + ", but the vector's elements have another size.");
  }
  // The deleter holds the engine, so that the engine outlives the context however that ends.
  struct Destroy {
    std::shared_ptr<tactica_MODEL_engine> engine;
    void operator()(tactica_MODEL_context *context) const { tactica_MODEL_destroy_context(context); }
  };
  using Owner = std::unique_ptr<tactica_MODEL_context, Destroy>;
  Owner context_;
};

class Engine {
 public:
  explicit Engine(const std::string &weights, int device = 0) {
    tactica_MODEL_engine *made;
    detail::check(tactica_MODEL_load(weights.c_str(), device, &made));
    engine_.reset(made, tactica_MODEL_destroy_engine);
  }
  static std::vector<tactica_tensor> inputs() { return detail::listed(tactica_MODEL_input); }
  static std::vector<tactica_tensor> outputs() { return detail::listed(tactica_MODEL_output); }
  Context context() const { return Context(engine_); }

 private:
  std::shared_ptr<tactica_MODEL_engine> engine_;
};

}  // namespace tactica_MODEL
