// The Python module: reads arguments, picks an instruction set and runs a team without the GIL.
#include <pybind11/stl.h>

#include <numeric>
#include <vector>

#include "common/bindings.h"
#include "common/processor.h"
#include "cpu/kernels.h"

namespace vadfast {
namespace {

// The builds that this processor runs, best first.
const std::vector<std::pair<std::string, const Kernels*>>& usable() {
  static const auto builds = [] {
    std::vector<std::pair<std::string, const Kernels*>> found;
#ifdef VAD_X86
    if (this_processor().avx512) found.emplace_back("avx512", &avx512_kernels);
    if (this_processor().avx2) found.emplace_back("avx2", &avx2_kernels);
#endif
    found.emplace_back("portable", &portable_kernels);
    return found;
  }();
  return builds;
}

const Kernels& kernels_for(const std::string& wanted) {
  for (const auto& [name, kernels] : usable())
    if (name == wanted) return *kernels;
  throw py::value_error("this processor cannot run the instruction set " + wanted);
}

template <class Args>
void run(void (*Kernels::*op)(const Args&, Worker&), const Args& args, const py::kwargs& call) {
  const Kernels& kernels = kernels_for(call["instruction_set"].cast<std::string>());
  const int threads = call["threads"].cast<int>();
  if (threads < 1) throw py::value_error("threads must be at least 1");
  const py::gil_scoped_release unlocked;
  run_team(threads, [&](Worker& worker) { (kernels.*op)(args, worker); });
}

// Owns the widths that Mlp points to.
struct MlpCall {
  std::vector<int> hidden, classes;
  Mlp mlp;

  MlpCall(const py::kwargs& call, int64_t latents) {
    const py::object decoder = call["decoder"];
    const auto noise = decoder.attr("noise").cast<std::string>();
    hidden = decoder.attr("hidden").cast<std::vector<int>>();
    classes = decoder.attr("classes").cast<std::vector<int>>();
    mlp = {address<float>(decoder.attr("weights")),
           address<float>(decoder.attr("floor")),
           address<float>(decoder.attr("limits")),
           hidden.data(),
           classes.data(),
           int(hidden.size()),
           decoder.attr("latent_dim").cast<int>(),
           int(extent(decoder.attr("floor"), 0)),
           int(classes.size()),
           std::accumulate(classes.begin(), classes.end(), 0),
           decoder.attr("activation").cast<std::string>() == "silu",
           decoder.attr("skip").cast<bool>(),
           noise == "cell"     ? Noise::kCell
           : noise == "column" ? Noise::kColumn
                               : Noise::kFixed};
    if ((!call["x"].is_none() && extent(call["x"], 1) != mlp.cells()) || latents != mlp.latents)
      throw py::value_error("the decoder does not fit the data or the latents");
  }
};

struct TileCall : MlpCall {
  TileArgs args;

  explicit TileCall(const py::kwargs& call)
      : MlpCall(call, extent(call["latents"].attr("table"), -1)),
        args{mlp,
             address<float>(call["x"]),
             read_posteriors(call),
             read_stream(call["stream"]),
             call["samples"].cast<int>(),
             address<float>(call["bound"])} {}
};

void train_step(const py::kwargs& call) {
  const TileCall tile(call);
  const TrainArgs args{tile.args,
                       read_rule(call["rule"]),
                       address<float>(call["schedule"]),
                       address<float>(call["row_weights"]),
                       call["batch_size"].cast<int64_t>(),
                       address<float>(call["gradient"]),
                       address<float>(call["moments"]),
                       read_rule(call["decoder_rule"]),
                       call["decoder_steps"].cast<int64_t>()};
  if (args.batch_size < 1 || extent(call["schedule"], 0) * args.batch_size < tile.args.posteriors.batch)
    throw py::value_error("the schedule needs one factor for each batch");
  run(&Kernels::train_step, args, call);
}

void infer_steps(const py::kwargs& call) {
  const TileCall tile(call);
  run(&Kernels::infer_steps,
      {tile.args, read_rule(call["rule"]), address<float>(call["schedule"]),
       int(extent(call["schedule"], 0))},
      call);
}

void weigh_samples(const py::kwargs& call) {
  const TileCall tile(call);
  run(&Kernels::weigh_samples,
      {tile.args, address<float>(call["concentration"]), address<float>(call["eps_moments"]),
       address<float>(call["cells"]), address<float>(call["probabilities"])},
      call);
}

void decode(const py::kwargs& call) {
  const py::object z = call["z"];
  const MlpCall decoder(call, extent(z, 2));
  run(&Kernels::decode,
      {decoder.mlp, address<float>(z), address<float>(call["x"]), address<float>(call["result"]),
       extent(z, 0), extent(z, 1)},
      call);
}

void gauss_newton(const py::kwargs& call) {
  const py::object z = call["start"];
  const MlpCall decoder(call, extent(z, 1));
  run(&Kernels::gauss_newton,
      {decoder.mlp, address<float>(call["x"]), address<float>(z), address<float>(call["z"]),
       address<float>(call["outputs"]), address<float>(call["log_lik"]), address<float>(call["left"]),
       address<float>(call["log_det"]), address<float>(call["root"]), extent(z, 0),
       call["steps"].cast<int>()},
      call);
}

void bank_attention(const py::kwargs& call) {
  const py::object queries = call["queries"], values = call["values"], uniforms = call["uniforms"];
  run(&Kernels::bank_attention,
      {address<float>(queries), address<float>(call["keys"]), address<float>(values),
       address<int32_t>(call["query_tags"]), address<int32_t>(call["entry_tags"]), address<float>(uniforms),
       address<float>(call["mean"]), address<float>(call["log_mass"]), address<float>(call["concentration"]),
       address<int64_t>(call["picked"]), extent(queries, 0), extent(values, 0), int(extent(queries, 1)),
       int(extent(values, 1)), int(extent(uniforms, 1))},
      call);
}

void condition(const py::kwargs& call) {
  const py::object x = call["x"];
  run(&Kernels::condition,
      {address<double>(call["precision"]), address<double>(x), address<int64_t>(call["ends"]),
       address<double>(call["mean"]), address<double>(call["variance"]), address<double>(call["covariance"]),
       address<double>(call["factor"]), extent(x, 0), int(extent(x, 1)), call["most_gaps"].cast<int>()},
      call);
}

void train_networks(const py::kwargs& call) {
  const py::object examples = call["examples"], rates = call["rates"];
  run(&Kernels::train_networks,
      {address<float>(call["state"]), address<float>(examples), address<int64_t>(call["counts"]),
       address<float>(call["lasso"]), address<float>(rates), extent(examples, 0), extent(examples, 1),
       call["steps_done"].cast<int64_t>(), int(extent(examples, 2) - 2), int(extent(rates, 0))},
      call);
}

void run_network(const py::kwargs& call) {
  const py::object inputs = call["inputs"], mean = call["mean"], rows = call["rows"];
  run(&Kernels::run_network,
      {address<float>(call["weights"]), address<int64_t>(inputs), address<int64_t>(call["networks"]),
       address<double>(mean), address<double>(call["std"]), address<int64_t>(rows),
       address<double>(call["shifts"]), address<double>(call["factors"]), extent(rows, 0), extent(mean, 2),
       int(extent(mean, 1)), int(extent(inputs, -1))},
      call);
}

// The nodes of each of these [trees, nodes, ...]. A walk down an incomplete tree would leave its arrays.
int tree_nodes(py::handle tensor) {
  const int nodes = int(extent(tensor, 1));
  if (nodes & (nodes + 1)) throw py::value_error("a tree needs 2^depth - 1 nodes");
  return nodes;
}

void grow_trees(const py::kwargs& call) {
  const py::object inputs = call["inputs"], targets = call["targets"], chances = call["chances"];
  const int width = int(extent(inputs, 1)), outputs = int(extent(targets, 1));
  if (width % kTreeInputStep || width > kMostTreeInputs || outputs < 1 || outputs > kMostTreeTargets)
    throw py::value_error("a tree cannot take these numbers of inputs and targets");
  const auto most_cells = call["most_cells"].cast<int64_t>();
  const int least_cells = call["least_cells"].cast<int>();
  if (least_cells < 1) throw py::value_error("least_cells must be at least 1");
  if (most_cells > INT32_MAX) throw py::value_error("a tree must have fewer than 2^31 cells");
  run(&Kernels::grow_trees,
      {address<float>(inputs), address<float>(targets), address<int64_t>(call["ranges"]),
       address<float>(chances), address<uint8_t>(call["splits"]), address<float>(call["thresholds"]),
       extent(chances, 0), most_cells, width, outputs, tree_nodes(chances), least_cells,
       call["refines"].cast<bool>()},
      call);
}

void run_trees(const py::kwargs& call) {
  const py::object splits = call["splits"], inputs = call["inputs"];
  run(&Kernels::run_trees,
      {address<uint8_t>(splits), address<float>(call["thresholds"]), address<float>(call["leaves"]),
       address<float>(inputs), address<int64_t>(call["first"]), address<int64_t>(call["stop"]),
       address<float>(call["sums"]), extent(inputs, 0), int(extent(inputs, 1)), tree_nodes(splits)},
      call);
}

void curve_means(const py::kwargs& call) {
  const py::object mean = call["mean"];
  run(&Kernels::curve_means,
      {address<float>(call["curves"]), address<float>(mean), address<float>(call["std"]),
       address<float>(call["result"]), extent(mean, 0), extent(mean, 1)},
      call);
}

}  // namespace
}  // namespace vadfast

PYBIND11_MODULE(_cpu, module) {
  using namespace vadfast;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& build : usable()) names.push_back(build.first);
    return names;
  });
  // For the engine, which is a module of its own.
  module.def("kernels", [](const std::string& name) { return py::capsule(&kernels_for(name), "kernels"); });
  module.def("masked_gaussian", [](const py::kwargs& call) {
    if (call["parts"].cast<int>() != call["threads"].cast<int>())
      throw py::value_error("each thread sums one part");
    run(&Kernels::masked_gaussian, read_gaussian(call), call);
  });
  module.def("reparameterize",
             [](const py::kwargs& call) { run(&Kernels::reparameterize, read_reparameterize(call), call); });
  module.def("latent_adam",
             [](const py::kwargs& call) { run(&Kernels::latent_adam, read_latent_adam(call), call); });
  module.def("train_step", train_step);
  module.def("infer_steps", infer_steps);
  module.def("weigh_samples", weigh_samples);
  module.def("decode", decode);
  module.def("gauss_newton", gauss_newton);
  module.def("bank_attention", bank_attention);
  module.def("condition", condition);
  module.def("train_networks", train_networks);
  module.def("run_network", run_network);
  module.def("grow_trees", grow_trees);
  module.def("run_trees", run_trees);
  module.def("curve_means", curve_means);
}
