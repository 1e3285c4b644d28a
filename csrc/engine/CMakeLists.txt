# One portable build. Its SIMD work is done by the kernels of csrc/cpu, which it is handed at run time.
pybind11_add_module(_engine NO_EXTRAS module.cpp ../cpu/team.cpp)
find_package(Threads REQUIRED)
# Without contraction, its float64 arithmetic rounds as NumPy's does.
set(flags -ffp-contract=off -fno-math-errno -fno-trapping-math)
list(TRANSFORM flags PREPEND "${VADFAST_FLAG_PREFIX}")
target_compile_options(_engine PRIVATE ${VADFAST_WARNINGS} ${flags})
target_link_libraries(_engine PRIVATE Threads::Threads)
