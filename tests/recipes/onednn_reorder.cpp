// Reorders float32 weights with oneDNN, from standard input to standard output.
// Usage: onednn_reorder SOURCE_TAG TARGET_TAG DIM...
#include <dnnl.hpp>

#include <cstdio>
#include <map>
#include <string>

#define TAG(name) {#name, dnnl::memory::format_tag::name}
#define TAGS(window)                                                                 \
  TAG(oi##window), TAG(goi##window), TAG(OI##window##8i8o), TAG(OI##window##16i16o), \
      TAG(gOI##window##8i8o), TAG(gOI##window##16i16o), TAG(Goi##window##16g)

int main(int argc, char** argv) {
  const std::map<std::string, dnnl::memory::format_tag> tags = {TAGS(w), TAGS(hw), TAGS(dhw),
                                                                TAG(Goiw8g), TAG(Goihw8g)};
  dnnl::memory::dims dims;
  for (int i = 3; i < argc; ++i) dims.push_back(std::stoll(argv[i]));
  dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  dnnl::stream stream(engine);
  dnnl::memory source({dims, dnnl::memory::data_type::f32, tags.at(argv[1])}, engine);
  dnnl::memory target({dims, dnnl::memory::data_type::f32, tags.at(argv[2])}, engine);
  if (std::fread(source.get_data_handle(), source.get_desc().get_size(), 1, stdin) != 1) return 1;
  dnnl::reorder(source, target).execute(stream, source, target);
  stream.wait();
  return std::fwrite(target.get_data_handle(), target.get_desc().get_size(), 1, stdout) != 1;
}
