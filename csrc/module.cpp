#include <nanobind/nanobind.h>

void bind_forest(nanobind::module_& module);
void bind_cpu(nanobind::module_& module);
void bind_decoder(nanobind::module_& module);

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // a traceback that lives until exit would print a page of them
  bind_forest(module);
  bind_cpu(module);
  bind_decoder(module);
}
