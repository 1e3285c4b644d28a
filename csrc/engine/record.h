// A model as the engine is given it: arrays and numbers by name. The arrays stay their owner's.
// vadfast/persistence has checked their shapes and places, and the engine trusts those.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

namespace vadfast::engine {

template <class T>
struct Span {
  const T* data = nullptr;
  int64_t size = 0;

  const T& operator[](int64_t i) const { return data[i]; }
  const T* begin() const { return data; }
  const T* end() const { return data + size; }
  Span part(int64_t first, int64_t count) const { return {data + first, count}; }
};

struct Interval {
  double low, high;
};

// An array [2, count] of lows and then highs.
struct Intervals {
  Span<double> ends;

  Interval operator[](int64_t i) const { return {ends[i], ends[ends.size / 2 + i]}; }
};

// Floats of any width, so that a large array need not be widened.
struct Floats {
  const void* data = nullptr;
  int bytes = 8;

  __attribute__((always_inline)) double operator[](int64_t i) const {
    if (bytes == 8) return static_cast<const double*>(data)[i];
    if (bytes == 4) return static_cast<const float*>(data)[i];
    const uint64_t half = static_cast<const uint16_t*>(data)[i];  // which is finite
    const double size = double((half & 0x3FF) | (half & 0x7C00 ? 0x400 : 0));
    const uint64_t bits = (half & 0x8000) << 48 | (std::max<uint64_t>(half >> 10 & 31, 1) + 1023 - 25) << 52;
    double unit;
    std::memcpy(&unit, &bits, sizeof unit);
    return size * unit;
  }

  // Asks for so many numbers from `first`, which will soon be read.
  void prefetch(int64_t first, int64_t count) const {
    const char* const start = static_cast<const char*>(data) + first * bytes;
    for (int64_t at = 0; at < count * bytes; at += 64) __builtin_prefetch(start + at);
    if (count) __builtin_prefetch(start + count * bytes - 1);
  }
};

struct Record {
  const void* data = nullptr;  // of an array
  int64_t size = 0;
  int bytes = 0;
  bool is_float = false;
  double number = 0;
  std::string text;
  std::vector<std::string> names;  // of the items, unless they are a list
  std::vector<Record> items;

  const Record* find(const std::string& name) const {
    for (size_t i = 0; i < names.size(); ++i)
      if (names[i] == name) return &items[i];
    return nullptr;
  }

  const Record& operator[](const std::string& name) const {
    if (const Record* found = find(name)) return *found;
    throw std::invalid_argument("the engine's record lacks " + name);
  }

  int whole(const std::string& name) const { return int((*this)[name].number); }

  template <class T>
  Span<T> array(const std::string& name) const {
    const Record& own = (*this)[name];
    if (own.bytes != sizeof(T) || own.is_float != std::is_floating_point_v<T>)
      throw std::invalid_argument("the engine's record has the wrong type of " + name);
    return {static_cast<const T*>(own.data), own.size};
  }

  Intervals intervals(const std::string& name) const { return {array<double>(name)}; }
  Floats floats(const std::string& name) const { return {(*this)[name].data, (*this)[name].bytes}; }
};

}  // namespace vadfast::engine
