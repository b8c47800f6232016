// A SIMULATION of many workers behind one shared cache, drawing tiles from the library's schedule.
// It counts traffic and predicts no time. docs/tile-orders.md gives the model and its limits.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <list>
#include <queue>
#include <random>
#include <unordered_map>
#include <vector>

#include "schedule/segment.hpp"

namespace slantile {
namespace {

constexpr int64_t kElementBytes = 2;
constexpr int kSeeds = 3;

struct Machine {
  const char* name;
  int64_t workers;
  int64_t cache_mib;
  int64_t tile_m;
  int64_t tile_n;
  int64_t step_k;
  double spread;  ///< each tile runs up to this much slower or faster than the mean
};

struct Shape {
  int64_t m;
  int64_t k;
  int64_t n;

  [[nodiscard]] double operand_bytes() const {
    return static_cast<double>((m + n) * k * kElementBytes);
  }
};

/// A fully associative cache that evicts the least recently used block.
class Cache {
 public:
  explicit Cache(int64_t bytes) : free_(bytes) {}

  /// Returns whether the block was there.
  bool touch(int64_t key, int64_t bytes) {
    if (const auto found = places_.find(key); found != places_.end()) {
      blocks_.splice(blocks_.begin(), blocks_, found->second);
      return true;
    }
    places_[key] = blocks_.insert(blocks_.begin(), {key, bytes});
    for (free_ -= bytes; free_ < 0; blocks_.pop_back()) {
      free_ += blocks_.back().bytes;
      places_.erase(blocks_.back().key);
    }
    return false;
  }

 private:
  struct Block {
    int64_t key;
    int64_t bytes;
  };
  int64_t free_;
  std::list<Block> blocks_;
  std::unordered_map<int64_t, std::list<Block>::iterator> places_;
};

struct Traffic {
  double fetched = 0;     ///< bytes of `a` and `b` that missed the cache
  double contention = 0;  ///< workers on the busier of a tile's two panels, averaged over all steps
};

/// A worker's place in a tile.
struct Worker {
  double time = 0;
  double step_time = 0;
  int64_t k = 0;
  Tile tile{};

  bool operator<(const Worker& other) const { return time > other.time; }
};

Traffic replay(const Machine& machine, const Shape& shape, const Plan& plan, unsigned seed) {
  std::array segments{Segment{.rows = shape.m, .cols = shape.n, .depth = shape.k}};
  const Schedule schedule(segments, plan);
  Cache cache(machine.cache_mib * kMiB);
  std::mt19937 random(seed);
  // A tile reads one panel of `a` and one of `b`. The key of the first is its first row, and the
  // key of the second is M plus its first column.
  const auto panels_of = [&](const Tile& tile) {
    return std::array{tile.rows.begin, shape.m + tile.cols.begin};
  };
  std::unordered_map<int64_t, int64_t> readers;
  std::priority_queue<Worker> workers;

  int64_t turn = 0;
  const auto draw_tile = [&](double time) {
    if (turn == schedule.size()) return;
    const Tile tile = schedule.at(turn++);
    for (const int64_t panel : panels_of(tile)) ++readers[panel];
    // The standard distributions are avoided because their values differ between libraries.
    const double jitter = 2 * static_cast<double>(random()) / std::mt19937::max() - 1;
    workers.push({time, 1 + machine.spread * jitter, 0, tile});
  };
  for (int64_t worker = 0; worker < machine.workers; ++worker) draw_tile(0);

  Traffic traffic;
  double steps = 0;
  int64_t output_key = 0;
  while (!workers.empty()) {
    Worker worker = workers.top();
    workers.pop();
    const Tile& tile = worker.tile;
    const auto [a_panel, b_panel] = panels_of(tile);
    if (worker.k >= shape.k) {
      cache.touch(--output_key, tile.rows.size() * tile.cols.size() * kElementBytes);
      --readers[a_panel];
      --readers[b_panel];
      draw_tile(worker.time);
      continue;
    }
    const auto read = [&](int64_t panel, int64_t width) {
      const int64_t bytes = width * std::min(machine.step_k, shape.k - worker.k) * kElementBytes;
      const bool cached = cache.touch(panel * shape.k + worker.k, bytes);
      if (!cached) traffic.fetched += static_cast<double>(bytes);
    };
    read(a_panel, tile.rows.size());
    read(b_panel, tile.cols.size());
    traffic.contention += static_cast<double>(std::max(readers[a_panel], readers[b_panel]));
    ++steps;
    worker.k += machine.step_k;
    worker.time += worker.step_time;
    workers.push(worker);
  }
  traffic.contention /= steps;
  return traffic;
}

/// Prints the geometric means over the shapes and the seeds.
void print_cell(const Machine& machine, std::span<const Shape> shapes, TileOrder order,
                int64_t group) {
  const Plan plan{
      .tile_m = machine.tile_m, .tile_n = machine.tile_n, .order = order, .group = group};
  const double weight = 1 / static_cast<double>(shapes.size() * kSeeds);
  Traffic mean{1, 1};
  for (const Shape& shape : shapes) {
    for (unsigned seed = 0; seed < kSeeds; ++seed) {
      const Traffic traffic = replay(machine, shape, plan, seed);
      mean.fetched *= std::pow(traffic.fetched / shape.operand_bytes(), weight);
      mean.contention *= std::pow(traffic.contention, weight);
    }
  }
  std::printf(" %6.2f /%5.1f", mean.fetched, mean.contention);
}

void print_table(const Machine& machine, std::span<const Shape> shapes) {
  const auto whole = [](int64_t value) { return static_cast<int>(value); };
  const auto root = static_cast<int64_t>(std::ceil(std::sqrt(machine.workers)));
  const std::array<int64_t, 7> groups{2, 4, 6, 8, 12, 16, root};
  std::printf("\n%s: %d workers, %d MiB, tiles %d x %d\n", machine.name, whole(machine.workers),
              whole(machine.cache_mib), whole(machine.tile_m), whole(machine.tile_n));
  for (const Shape& shape : shapes) {
    std::printf("  %d x %d x %d, operands %.0f MiB\n", whole(shape.m), whole(shape.k),
                whole(shape.n), shape.operand_bytes() / kMiB);
  }
  std::printf("%-9s", "group");
  for (const int64_t group : groups) std::printf("%14d", whole(group));
  for (const TileOrder order : {TileOrder::row, TileOrder::panel, TileOrder::diagonal}) {
    std::printf("\n%-9s", std::string(name_of(order)).c_str());
    for (const int64_t group : groups) {
      print_cell(machine, shapes, order, group);
      if (order == TileOrder::row) break;
    }
  }
  std::puts("");
}

constexpr std::array kMachines{
    Machine{"CPU", 20, 32, 512, 512, 256, 0.1},  Machine{"CPU", 32, 32, 512, 512, 256, 0.1},
    Machine{"CPU", 64, 32, 512, 512, 256, 0.1},  Machine{"CPU", 128, 96, 512, 512, 256, 0.1},
    Machine{"GPU", 132, 25, 128, 256, 64, 0.02}, Machine{"GPU", 132, 50, 128, 256, 64, 0.02},
};

// The last two shapes give irregular grids; the others favour groups that are powers of two.
constexpr std::array kShapes{
    Shape{2048, 7168, 16384},  Shape{4096, 4096, 4096},  Shape{8192, 8192, 8192},
    Shape{16384, 4096, 14336}, Shape{5500, 4096, 11008}, Shape{9500, 3584, 18944},
};

}  // namespace
}  // namespace slantile

int main(int count, char** arguments) {
  const bool each_shape = count == 2 && std::string_view(arguments[1]) == "--each-shape";
  if (count > 1 && !each_shape) {
    std::fputs("usage: bench_cache_simulation [--each-shape]\n", stderr);
    return 2;
  }
  std::puts("SIMULATION, not a measurement. Each cell is a geometric mean of:");
  std::puts("bytes fetched as a multiple of the operands' size / workers on the same panel.");
  std::puts("The last group is ceil(sqrt(workers)). The row order has no group.");
  const std::span shapes(slantile::kShapes);
  const size_t together = each_shape ? 1 : shapes.size();
  for (const slantile::Machine& machine : slantile::kMachines) {
    for (size_t first = 0; first < shapes.size(); first += together) {
      slantile::print_table(machine, shapes.subspan(first, together));
    }
  }
}
