// Every CPU op on awkward shapes, without Python, for the sanitisers. test_sanitisers.py builds it.
// With an argument (overrun, overflow, race or nan) it misuses a kernel, and must fail.
// With the argument results it also prints every result, which test_ports.py compares between systems.
#include "engine_ops.h"
#include "harness.h"

namespace vadfast {
namespace {

constexpr Stream kStream{0x9E3779B97F4A7C15u, (int64_t(1) << 32) - 7, 3};  // rows cross 2^32
constexpr LatentRule kAdam{0.01f, 0.1f, 0.001f, 1e-8f, -0.105360516f, -0.0010005f, 1, true, true, true};
constexpr LatentRule kSgd{0.01f, 0.1f, 0.001f, 1e-8f, -0.105360516f, -0.0010005f, 1, false, false, false};

// A table's posteriors, and a batch of its rows.
struct Table {
  const int batch, latents, size;
  Floats state;
  std::vector<int32_t> steps;
  std::vector<int64_t> rows;

  Table(Random& random, int batch, int latents, bool gathered)
      : batch(batch),
        latents(latents),
        size(gathered ? 2 * batch - 1 : batch),
        state(random.floats(size * 6 * latents, -0.5f, 0.5f)),
        steps(size, 3),
        rows(gathered ? batch : 0) {
    // With Adam's v near 0, a step would magnify rounding.
    for (int row = 0; row < size; ++row)
      for (int i = 4 * latents; i < 6 * latents; ++i) state[row * 6 * latents + i] += 1;
    // Both ends of the table, where a stray access leaves the buffer.
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = size - 1 - 2 * i;
  }

  LatentBatch view() { return {state.data(), steps.data(), rows.data(), batch, latents}; }

  void require_steps(int taken) const {
    for (int row = 0; row < size; ++row)
      require(steps[row] == 3 + (rows.empty() || row % 2 == 0 ? taken : 0), "a step count is wrong");
  }
};

// A vector has 4, 8 or 16 lanes, a panel two vectors of rows, and a tile 128 rows times samples.
struct Pointwise {
  int batch, width, samples;
  bool gathered, weighted, masked, per_cell;
};

const Pointwise kPointwise[] = {
    {1, 1, 1, false, true, false, false},  {7, 3, 2, true, true, true, true},
    {8, 4, 1, true, false, true, false},   {9, 5, 3, false, true, true, false},
    {15, 7, 1, true, true, false, true},   {16, 8, 2, false, false, false, true},
    {17, 9, 1, true, true, true, false},   {31, 15, 2, false, true, true, true},
    {33, 17, 3, true, true, false, false}, {1030, 2, 1, true, true, true, false},
};

void masked_gaussian(const Pointwise& s, Run& run) {
  Random random;
  const Table table(random, s.batch, 0, s.gathered);
  const int items = s.samples * s.batch, cells = items * s.width;
  Floats x = random.floats(table.size * s.width);
  std::vector<uint8_t> mask(s.masked ? x.size() : 0, 1);
  for (size_t i = 1; i < x.size(); ++i) {
    if (random.below(4)) continue;
    x[i] = NAN;
    if (s.masked) mask[i] = 0;
  }
  const Floats mean = random.floats(cells), log_std = random.floats(s.per_cell ? cells : s.width);
  const Floats weights = random.floats(s.weighted ? items : 0, 0, 1);
  Floats log_lik = blank(items), d_mean = blank(s.weighted ? cells : 0);
  Floats d_log_std = blank(!s.weighted ? 0 : s.per_cell ? cells : run.threads * s.width);
  run.call(&Kernels::masked_gaussian, {x.data(), mask.data(), table.rows.data(), mean.data(), log_std.data(),
                                       weights.data(), log_lik.data(), d_mean.data(), d_log_std.data(),
                                       s.batch, s.samples, s.width, run.threads, s.per_cell});
  Floats summed(s.weighted ? log_std.size() : 0);  // over the threads' parts
  for (size_t i = 0; i < d_log_std.size(); ++i) summed[i % summed.size()] += d_log_std[i];
  run.keep(log_lik, d_mean, summed);
}

void reparameterize(const Pointwise& s, Run& run) {
  Random random;
  Table table(random, s.batch, s.width, s.gathered);
  Floats z = blank(s.samples * s.batch * s.width), log_ratio = blank(s.samples * s.batch);
  run.call(&Kernels::reparameterize, {table.view(), kStream, s.samples, z.data(), log_ratio.data()});
  table.require_steps(0);
  run.keep(z, log_ratio);
}

void latent_adam(const Pointwise& s, Run& run) {
  Random random;
  Table table(random, s.batch, s.width, s.gathered);
  const Floats dz = random.floats(s.samples * s.batch * s.width);
  const Floats weights = random.floats(s.weighted ? s.samples * s.batch : 0, 0, 1);
  for (const LatentRule& rule : {kAdam, kSgd})
    run.call(&Kernels::latent_adam, {table.view(), kStream, rule, s.samples, dz.data(), weights.data()});
  table.require_steps(2);
  run.keep(table.state);
}

enum Option {
  kSilu = 1,
  kSkip = 2,
  kCensored = 4,
  kGathered = 8,
  kBare = 16,  // plain SGD, and null for every optional buffer
};

struct Model {
  int rows, batch_size, samples, latents, columns;
  std::vector<int> hidden, classes;
  Noise noise;
  int options;
};

const Model kModels[] = {
    {1, 1, 1, 1, 1, {}, {}, Noise::kFixed, 0},
    {7, 3, 2, 3, 3, {5}, {}, Noise::kColumn, kSkip | kGathered},
    {9, 9, 1, 4, 0, {7}, {2, 5}, Noise::kColumn, kSilu | kGathered},
    {8, 20, 3, 5, 0, {}, {3}, Noise::kCell, kSkip},
    {15, 8, 1, 7, 9, {}, {}, Noise::kCell, kCensored | kGathered},
    {17, 16, 2, 8, 7, {13, 6}, {1, 4}, Noise::kCell, kSilu | kSkip | kCensored | kGathered},
    {16, 16, 1, 9, 8, {16, 1, 15}, {2}, Noise::kFixed, kSkip | kCensored | kBare},
    {33, 31, 1, 17, 17, {33}, {}, Noise::kColumn, kSilu | kSkip | kCensored},
    {19, 17, 17, 2, 4, {3}, {3}, Noise::kColumn, kSilu | kGathered},  // K alone overfills a tile
    {129, 127, 1, 2, 5, {4}, {}, Noise::kCell, kSilu | kGathered | kBare},
    {300, 257, 1, 1, 2, {2}, {2}, Noise::kColumn, kSilu | kSkip | kGathered},  // several tiles for a thread
    {3, 2, 1, 2, 3, {515}, {}, Noise::kFixed, kSilu | kSkip},  // a layer wider than a product's chunks
};

// The buffers behind TileArgs.
struct Problem {
  const Model& m;
  const bool full = !(m.options & kBare);
  const LatentRule rule = full ? kAdam : kSgd;
  Random random;
  Table table{random, m.rows, m.latents, bool(m.options & kGathered)};
  Floats floor = random.floats(m.columns, 0.2f, 0.5f), limits = blank(2 * m.columns), bound = blank(m.rows);
  Floats x = blank(table.size * (m.columns + m.classes.size())), weights;
  int logits = 0;

  explicit Problem(const Model& model) : m(model) {
    for (const int count : m.classes) logits += count;
    int size = m.noise == Noise::kColumn ? m.columns : 0, inputs = m.latents;
    for (const int width : m.hidden) size += width * (inputs + 1), inputs = width;
    const int outputs = (m.noise == Noise::kCell ? 2 : 1) * m.columns + logits;
    if (m.options & kSkip && !m.hidden.empty()) inputs += m.latents;
    weights = random.floats(size + outputs * (inputs + 1), -0.25f, 0.25f);
    // Columns take turns: censored at both ends, above, below, and not at all.
    for (int c = 0; c < m.columns; ++c) {
      limits[c] = m.options & kCensored && c % 2 == 0 ? -0.5f : -INFINITY;
      limits[m.columns + c] = m.options & kCensored && c % 4 < 2 ? 0.5f : INFINITY;
    }
    const int cells = m.columns + int(m.classes.size());
    for (int i = 0; i < table.size * cells; ++i) {
      const int c = i % cells;
      if (i / cells == 2 || (i > 0 && random.below(4) == 0)) continue;  // row 2 is all gaps
      if (c >= m.columns) {
        x[i] = float(random.below(m.classes[c - m.columns]));
      } else {
        const float value = random.between(-1, 1);
        x[i] = value < limits[c] ? -INFINITY : value > limits[m.columns + c] ? INFINITY : value;
      }
    }
  }

  TileArgs args() {
    const Mlp mlp{weights.data(),
                  floor.data(),
                  limits.data(),
                  m.hidden.data(),
                  m.classes.data(),
                  int(m.hidden.size()),
                  m.latents,
                  m.columns,
                  int(m.classes.size()),
                  logits,
                  bool(m.options & kSilu),
                  bool(m.options & kSkip),
                  m.noise};
    return {mlp, x.data(), table.view(), kStream, m.samples, bound.data()};
  }

  void train(Run& run, int64_t decoder_steps = 5) {
    const Floats schedule = random.floats((m.rows + m.batch_size - 1) / m.batch_size, 0.5f, 1);
    const Floats row_weights = random.floats(full ? table.size : 0, 0, 2);
    Floats gradient = blank(weights.size()), moments = random.floats(full ? 2 * weights.size() : 0, 0.1f, 1);
    run.call(&Kernels::train_step, {args(), rule, schedule.data(), row_weights.data(), m.batch_size,
                                    gradient.data(), moments.data(), kAdam, decoder_steps});
    run.keep(bound, table.state, weights, gradient, moments);
  }
};

void train_step(const Model& m, Run& run) {
  Problem p(m);
  p.train(run);
  p.table.require_steps(1);
}

void infer_steps(const Model& m, Run& run) {
  Problem p(m);
  const Floats schedule{1, 0.5f};
  run.call(&Kernels::infer_steps, {p.args(), p.rule, schedule.data(), 2});
  p.table.require_steps(2);
  run.keep(p.bound, p.table.state);
}

void weigh_samples(const Model& m, Run& run) {
  Problem p(m);
  Floats concentration = blank(m.rows), eps_moments = blank(m.rows * 2 * m.latents);
  Floats cells = blank(p.full * m.rows * 2 * m.columns), probabilities = blank(p.full * m.rows * p.logits);
  run.call(&Kernels::weigh_samples,
           {p.args(), concentration.data(), eps_moments.data(), cells.data(), probabilities.data()});
  p.table.require_steps(0);
  run.keep(p.bound, concentration, eps_moments, cells, probabilities);
}

void decode(const Model& m, Run& run) {
  Problem p(m);
  const int outputs = (m.noise == Noise::kCell ? 2 : 1) * m.columns + p.logits;
  const Floats z = p.random.floats(p.table.size * m.samples * m.latents);
  Floats result = blank(p.table.size * m.samples * (p.full ? 1 : outputs));
  run.call(&Kernels::decode,
           {p.args().mlp, z.data(), p.full ? p.x.data() : nullptr, result.data(), p.table.size, m.samples});
  run.keep(result);
}

// With one step, since a later one may gain only rounding, and be kept by one build alone.
void gauss_newton(const Model& m, Run& run) {
  Problem p(m);
  const int rows = p.table.size, outputs = (m.noise == Noise::kCell ? 2 : 1) * m.columns + p.logits;
  // Far from the modes, since rounding decides whether a step that gains next to nothing is taken.
  const Floats z = p.random.floats(rows * m.latents, 2, 3);
  Floats mode = blank(z.size()), decoded = blank(rows * outputs), root = blank(p.full * z.size() * m.latents);
  Floats log_lik = blank(rows), left = log_lik, log_det = log_lik;
  run.call(&Kernels::gauss_newton, {p.args().mlp, p.x.data(), z.data(), mode.data(), decoded.data(),
                                    log_lik.data(), left.data(), log_det.data(), root.data(), rows, 1});
  run.keep(mode, decoded, log_lik, left, log_det, root);
}

// A chunk has 96 entries, and a tile four panels of rows.
struct Bank {
  int rows, entries, features, width, picks;
};

const Bank kBanks[] = {{1, 1, 1, 1, 1},   {9, 1, 3, 4, 2},      {7, 95, 7, 0, 3},  {17, 96, 8, 9, 0},
                       {33, 97, 9, 7, 1}, {15, 193, 17, 17, 4}, {65, 13, 4, 8, 2}, {329, 5, 5, 3, 1}};

void bank_attention(const Bank& s, Run& run) {
  Random random;
  const Floats queries = random.floats(s.rows * s.features), keys = random.floats(s.entries * s.features);
  const Floats values = random.floats(s.entries * s.width);
  Floats uniforms = random.floats(s.rows * s.picks, 0, 1);
  if (s.picks) uniforms.front() = 0, uniforms.back() = 1 - 0x1p-24f;
  std::vector<int32_t> query_tags(s.rows), entry_tags(s.entries);
  for (int row = 0; row < s.rows; ++row) query_tags[row] = (row + 1) % 4;
  for (int entry = 0; entry < s.entries; ++entry) entry_tags[entry] = entry % 3;
  Floats mean = blank(s.rows * s.width), log_mass = blank(s.rows), concentration = blank(s.rows);
  std::vector<int64_t> picked(uniforms.size(), -1);
  run.call(&Kernels::bank_attention,
           {queries.data(), keys.data(), values.data(), query_tags.data(), entry_tags.data(), uniforms.data(),
            mean.data(), log_mass.data(), concentration.data(), picked.data(), s.rows, s.entries, s.features,
            s.width, s.picks});
  for (int row = 0; row < s.rows; ++row) {
    const bool closed = s.entries == 1 && query_tags[row] == 0;
    require(closed == (log_mass[row] == -INFINITY), "log_mass is -inf only with no entry open");
    if (closed) log_mass[row] = 0;
    for (int i = row * s.picks; i < (row + 1) * s.picks; ++i) {
      require(0 <= picked[i] && picked[i] < s.entries, "a pick is out of range");
      require(closed || entry_tags[picked[i]] != query_tags[row], "a closed entry is picked");
    }
  }
  run.keep(mean, log_mass, concentration, Floats(picked.begin(), picked.end()));
}

// A vector has 2, 4 or 8 rows, and products take four lines of a row's square at a time.
struct Gaps {
  int rows, features, most;
};

const Gaps kGaps[] = {{1, 1, 0}, {1, 1, 1},  {3, 2, 2},  {5, 7, 0},   {7, 3, 3},   {9, 9, 1},
                      {8, 4, 4}, {17, 8, 5}, {33, 9, 6}, {19, 17, 8}, {41, 13, 13}};

void condition(const Gaps& s, Run& run) {
  using Doubles = std::vector<double>;
  Random random;
  const int n = s.features;
  Doubles precision(n * n), x(s.rows * n);
  for (int i = 0; i < n; ++i)
    for (int j = 0; j <= i; ++j)
      precision[i * n + j] = precision[j * n + i] = i == j ? n : random.between(-1, 1);
  for (double& value : x) value = random.between(-1, 1);
  std::vector<int64_t> ends(s.rows);
  int gaps = 0;
  for (int row = 0; row < s.rows; ++row) {
    // The scratch is reused, so squares must both shrink and grow.
    const int count = row == 0 || row == s.rows - 1 ? s.most : random.below(s.most + 1);
    for (int i = 0, start = random.below(n); i < count; ++i) x[row * n + (start + i) % n] = NAN;
    ends[row] = gaps += count;
  }
  for (const int extra : {0, 1, 2}) {
    Doubles mean(x.size(), NAN), variance(x.size(), NAN);
    Doubles covariance(extra == 1 ? run.threads * n * n : 0), factor(extra == 2 ? gaps * n : 0);
    run.call(&Kernels::condition, {precision.data(), x.data(), ends.data(), mean.data(), variance.data(),
                                   covariance.data(), factor.data(), s.rows, n, s.most});
    for (size_t i = 0; i < x.size(); ++i)
      require(std::isnan(x[i]) ? variance[i] > 0 : variance[i] == 0 && mean[i] == x[i], "only gaps vary");
    Doubles summed(n * n);  // over the threads' parts
    for (size_t i = 0; i < covariance.size(); ++i) summed[i % summed.size()] += covariance[i];
    for (const Doubles* each : {&mean, &variance, &summed, &factor})
      run.keep(Floats(each->begin(), each->end()));
  }
}

int network_size(int inputs) { return (2 * inputs + 36) * 32 + 2; }

// A batch has 128 examples.
struct Training {
  int inputs, steps;
  std::vector<int64_t> counts;  // the largest last, so that its batches end near the buffer's end
};

const Training kTrainings[] = {{1, 1, {1}}, {2, 2, {5, 0, 129}}, {17, 1, {0, 3}}};

void train_networks(const Training& s, Run& run) {
  Random random;
  const int networks = int(s.counts.size()), size = network_size(s.inputs), width = 2 * s.inputs + 2;
  const int64_t rows = s.counts.back() + 127;  // the least that a step can need
  Floats state = random.floats(networks * 3 * size, -0.25f, 0.25f);
  for (size_t i = 0; i < state.size(); ++i) state[i] += i / size % 3 == 2;  // v, away from 0
  Floats examples = random.floats(networks * rows * width);
  for (size_t i = width - 1; i < examples.size(); i += width) examples[i] += 1.5f;  // the stds
  const Floats lasso = random.floats(networks, 0, 2), rates = random.floats(2 * s.steps, 0.01f, 0.1f);
  run.call(&Kernels::train_networks, {state.data(), examples.data(), s.counts.data(), lasso.data(),
                                      rates.data(), networks, rows, 1, 2 * s.inputs, s.steps});
  run.keep(state);
}

// A thread takes 128 pairs of a row and a draw at a time.
struct Cells {
  int count, draws, features, inputs;
};

const Cells kCells[] = {{1, 1, 1, 1}, {7, 1, 3, 11}, {43, 3, 5, 2}, {1, 130, 2, 1}, {3, 3, 40, 37}};

void run_network(const Cells& s, Run& run) {
  Random random;
  const int table_rows = 2 * s.count - 1;
  const int count = s.draws == 1 ? 3 : 1;  // of networks
  const Floats weights = random.floats(count * network_size(s.inputs), -0.25f, 0.25f);
  std::vector<double> mean(table_rows * s.features * s.draws), std(table_rows * s.features);
  for (double& value : mean) value = random.between(-5, 5);
  for (double& value : std) value = random.between(0, 1);
  // Both ends of the table, and of a row.
  std::vector<int64_t> rows(s.count), chosen(count * s.inputs), networks(count > 1 ? s.count : 0);
  for (int i = 0; i < s.count; ++i) rows[i] = table_rows - 1 - 2 * i;
  for (size_t i = 0; i < networks.size(); ++i) networks[i] = count - 1 - (s.count - 1 - i) * count / s.count;
  for (int i = 0; i < count * s.inputs; ++i) chosen[i] = (s.features - 1 + i) % s.features;
  std::vector<double> shifts(s.count * s.draws, NAN), factors = shifts;
  run.call(&Kernels::run_network,
           {weights.data(), chosen.data(), networks.data(), mean.data(), std.data(), rows.data(),
            shifts.data(), factors.data(), s.count, s.draws, s.features, s.inputs});
  run.keep(Floats(shifts.begin(), shifts.end()), Floats(factors.begin(), factors.end()));
}

void curve_means(const Pointwise& s, Run& run) {
  Random random;
  // In the order of Curves. Every other column has a point mass.
  const float fields[14] = {0.1f, 0.9f, -2, 2, -4, 4, -1.5f, 1.5f, -1, 9, -0.8f, INFINITY, 1.2f, 0};
  Floats curves(14 * s.width), result = blank(s.batch * s.width);
  for (int i = 0; i < 14 * s.width; ++i)
    curves[i] = i / s.width == 10 && i % 2 ? -INFINITY : fields[i / s.width];
  const Floats mean = random.floats(result.size(), -3, 3), std = random.floats(result.size(), 0, 5);
  run.call(&Kernels::curve_means, {curves.data(), mean.data(), std.data(), result.data(), s.batch, s.width});
  run.keep(result);
}

struct Grove {
  int depth, width, outputs, least_cells;
  std::vector<int64_t> sizes;  // the cells of each tree
};

const Grove kGroves[] = {{1, 16, 1, 1, {2}},        {0, 16, 1, 4, {9}},           {2, 16, 1, 4, {0, 0}},
                         {8, 16, 2, 1, {3, 0, 90}}, {3, 16, 3, 10, {19, 20, 77}}, {2, 64, 4, 4, {33}}};

void grow_trees(const Grove& s, Run& run) {
  Random random;
  const int trees = int(s.sizes.size()), nodes = (1 << s.depth) - 1;
  std::vector<int64_t> ranges;
  int64_t cells = 0, most_cells = 0;
  for (const int64_t size : s.sizes) {
    ranges.push_back(cells);
    ranges.push_back(cells += size);
    if (size > most_cells) most_cells = size;
  }
  const Floats inputs = random.floats(cells * s.width);
  Floats targets(cells * s.outputs), chances = random.floats(trees * nodes * 2, 0, 1);
  for (float& target : targets) target = float(random.below(17) - 8);  // so that no rounding picks a split
  for (size_t i = 0; i < chances.size(); i += 5) chances[i] = 1 - 0x1p-24f;  // a node's last cell
  std::vector<uint8_t> splits(trees * nodes);
  Floats thresholds(trees * nodes, INFINITY);
  run.call(&Kernels::grow_trees,
           {inputs.data(), targets.data(), ranges.data(), chances.data(), splits.data(), thresholds.data(),
            trees, most_cells, s.width, s.outputs, nodes, s.least_cells, /* refines */ s.outputs % 2 == 0});
  for (float& threshold : thresholds) threshold = threshold == INFINITY ? 2 : threshold;
  run.keep(Floats(splits.begin(), splits.end()), thresholds, Floats{0});  // a depth of 0 has no other result
}

// A thread takes 256 cells at a time, and 16 with the same trees go side by side.
struct Forest {
  int cells, width, depth, trees;
  int alike;  // how many neighbours have the same trees
};

const Forest kForests[] = {{1, 1, 1, 1, 1},   {9, 16, 3, 0, 9},   {39, 16, 0, 3, 17},
                           {16, 5, 8, 2, 16}, {259, 16, 2, 5, 1}, {777, 16, 3, 4, 43}};

void run_trees(const Forest& s, Run& run) {
  Random random;
  const int nodes = (1 << s.depth) - 1;
  std::vector<uint8_t> splits(s.trees * nodes);
  for (uint8_t& input : splits) input = uint8_t(random.below(s.width));
  const Floats thresholds = random.floats(splits.size()), leaves = random.floats(s.trees * (nodes + 1));
  const Floats inputs = random.floats(s.cells * s.width);
  std::vector<int64_t> first(s.cells), stop(s.cells, s.trees);
  for (int i = 0; i < s.cells; ++i) first[i] = i / s.alike % (s.trees + 1);  // from all the trees to none
  Floats sums = blank(s.cells);
  run.call(&Kernels::run_trees, {splits.data(), thresholds.data(), leaves.data(), inputs.data(), first.data(),
                                 stop.data(), sums.data(), s.cells, s.width, nodes});
  run.keep(sums);
}

// One worker's failure must free those at a barrier, and reach the caller.
void check_failing_worker() {
  std::snprintf(context, sizeof context, "run_team");
  const auto job = [](const void*, Worker& worker) {
    worker.exchange(static_cast<float*>(worker.allocate(4)));
    if (worker.index == 1) throw worker.index;
    worker.barrier();
  };
  try {
    run_team(3, job, nullptr);
  } catch (int) {
    return;
  }
  require(false, "a worker's failure is lost");
}

// Every worker flushes subnormal inputs and results, and the caller gets its own mode back.
void check_subnormals() {
  std::snprintf(context, sizeof context, "subnormals");
  static const volatile float least_normal = 0x1p-126f, subnormal = 0x1p-127f;
  const auto job = [](const void*, Worker&) {
    const volatile float half = least_normal * 0.5f;
    const float result = half;
    uint32_t bits;  // a comparison of floats would flush it again
    std::memcpy(&bits, &result, sizeof bits);
    require(bits == 0, "a result is not flushed");
    require(subnormal * 4 == 0, "an input is not flushed");
  };
  run_team(2, job, nullptr);
  require(subnormal * 4 > 0, "the caller still flushes");
}

// Each fault happens inside a kernel, which shows that the kernels' own code is instrumented.
void commit_fault(const char* fault) {
  const auto is = [fault](const char* name) { return !std::strcmp(fault, name); };
  std::snprintf(context, sizeof context, "%s", fault);
  const Model model{64, 64, 1, 2, 8, {3}, {}, Noise::kColumn, kSilu | kGathered};
  Problem p(model);
  if (is("overrun")) p.bound = blank(model.rows - 1);
  if (is("race")) p.table.rows.back() = p.table.rows.front();  // two threads update one row
  if (is("nan")) p.weights[0] = NAN;
  Run run{usable_builds().back().kernels, 2};
  p.train(run, is("overflow") ? INT64_MAX : 0);
  require_close(run.results, run.results);
}

}  // namespace
}  // namespace vadfast

int main(int count, char** arguments) {
  using namespace vadfast;
  prints_results = count > 1 && !std::strcmp(arguments[1], "results");
  if (count > 1 && !prints_results) return commit_fault(arguments[1]), 0;
  for (const Build& build : usable_builds()) std::printf("build: %s\n", build.name);
  static_assert(sizeof(Kernels) == 19 * sizeof(void (*)()), "every op needs a line below");
  check("masked_gaussian", masked_gaussian, kPointwise);
  check("reparameterize", reparameterize, kPointwise);
  check("latent_adam", latent_adam, kPointwise);
  check("train_step", train_step, kModels);
  check("infer_steps", infer_steps, kModels);
  check("weigh_samples", weigh_samples, kModels);
  check("decode", decode, kModels);
  check("gauss_newton", gauss_newton, kModels);
  check("bank_attention", bank_attention, kBanks);
  check("condition", condition, kGaps);
  check("train_networks", train_networks, kTrainings);
  check("run_network", run_network, kCells);
  check("curve_means", curve_means, kPointwise);
  check("grow_trees", grow_trees, kGroves);
  check("run_trees", run_trees, kForests);
  check("packed_attention", packed_attention, kPackedBanks);  // and pack_bank
  check("correct", correct, kCorrections);
  check("standard_normals", standard_normals, kNormals);
  check_failing_worker();
  check_subnormals();
  std::puts("all passed");
}
