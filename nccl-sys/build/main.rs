//! Records and checks the NCCL that `NCCL_HOME` names at build time.

#[cfg(feature = "bindgen")]
mod generate;

fn main() {
    println!("cargo::rerun-if-env-changed=NCCL_HOME");
    #[cfg(feature = "bindgen")]
    {
        let h = std::fs::read_to_string(std::env::var("NCCL_HOME").unwrap() + "/include/nccl.h");
        let out = std::env::var("OUT_DIR").unwrap() + "/header.rs";
        std::fs::write(out, generate::generate(&h.unwrap()).unwrap()).unwrap();
    }
}
