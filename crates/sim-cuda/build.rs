fn main() {
    // Its own references stay its own, whatever is preloaded.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete");
}
