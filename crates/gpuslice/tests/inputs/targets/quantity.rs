//! Amounts of memory, against floating point's reading of the same text.

pub fn check(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let Ok(read) = gpuslice_config::memory_bytes(&text) else { return };
    let text = text.trim();
    let units = (1..).zip(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip("kMGTPE".chars()));
    let mut scaled = units.filter_map(|(power, (binary, decimal))| {
        let in_binary = text.strip_suffix(binary).map(|it| (it, 1024f64.powi(power)));
        in_binary.or(text.strip_suffix(decimal).map(|it| (it, 1000f64.powi(power))))
    });
    let (number, scale) =
        scaled.next().or(text.strip_suffix('m').map(|it| (it, 0.001))).unwrap_or((text, 1.0));
    let meant = number.parse::<f64>().unwrap() * scale;
    assert!(read >= 1 << 20 && (read as f64 - meant).abs() <= 1.0 + meant * 1e-12, "{read}");
}
