//! Generates the gRPC service from `proto/`.

use std::error::Error;
use std::path::PathBuf;

use prost::Message;
use prost_types::DescriptorProto;
use prost_types::field_descriptor_proto::Type;

const FILE: &str = "rls.proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../proto");
    let mut files = protox::compile([FILE], ["../proto"])?;
    std::fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("rls.bin"), files.encode_to_vec())?;

    files.file.iter_mut().filter(|file| file.name() == FILE).flat_map(|file| &mut file.message_type).for_each(as_bytes);
    tonic_prost_build::configure().build_client(false).build_transport(false).bytes(".").compile_fds(files)?;
    Ok(())
}

/// Reflection shows the types as declared, and the server handles these fields as bytes, which is the same on the wire.
///
/// Envoy forwards invalid UTF-8 in strings, and a decode error would let the request through. Metadata is encoded once
/// for each rule, not for each call.
fn as_bytes(message: &mut DescriptorProto) {
    for field in &mut message.field {
        if field.r#type() == Type::String || field.type_name() == ".google.protobuf.Struct" {
            field.set_type(Type::Bytes);
            field.type_name = None;
        }
    }
    message.nested_type.iter_mut().for_each(as_bytes);
}
