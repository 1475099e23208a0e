"""Stand-alone custom-op libraries.

`export_requests` collects the ops and their node signatures, `builds` selects each kernel's
specializations, and `objects` and `routines` compile them for each CPU level of an
`export_target`. `descriptor_codegen` describes them to the C runtime, `linking` links the library,
`glibc_versions` lowers its requirements, `load_test` verifies that it loads, and `wheels` packages
it.
"""
