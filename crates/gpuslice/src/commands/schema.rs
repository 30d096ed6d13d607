pub fn run() -> anyhow::Result<()> {
    Ok(crate::terminal::say_json(&gpuslice_config::json_schema())?)
}
