//! Opening a Vulkan or Metal device.

use std::sync::OnceLock;

use burn_wgpu::graphics::{AutoGraphicsApi, GraphicsApi};
use burn_wgpu::{RuntimeOptions, WgpuDevice, WgpuRuntime, init_setup};
use cubecl::Runtime;

use super::{Card, Gpu, GpuRuntime, Mode, Unavailable};

/// The Vulkan or Metal back end.
pub type Wgpu = Gpu<WgpuRuntime>;

impl GpuRuntime for WgpuRuntime {}

/// Opens the most powerful adapter, which is `Wgpu`'s default device.
pub fn open() -> Result<Card, Unavailable> {
    static CARD: OnceLock<Option<Card>> = OnceLock::new();
    let card = CARD.get_or_init(find).clone().ok_or_else(|| {
        Unavailable("there is no Vulkan or Metal device; install the GPU's driver".into())
    })?;
    super::product::check_pin(&WgpuRuntime::client(&WgpuDevice::default())).map_err(Unavailable)?;
    Ok(card)
}

/// CubeCL panics if there is no adapter, so this asks first.
fn adapter() -> Option<wgpu::AdapterInfo> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: AutoGraphicsApi::backend().into(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    Some(cubecl::future::block_on(instance.request_adapter(&Default::default())).ok()?.get_info())
}

/// Whether there is an adapter that is not a CPU.
pub fn has_hardware() -> bool {
    adapter().is_some_and(|adapter| adapter.device_type != wgpu::DeviceType::Cpu)
}

fn find() -> Option<Card> {
    adapter()?;
    super::configure();
    let device = WgpuDevice::default();
    let adapter =
        init_setup::<AutoGraphicsApi>(&device, RuntimeOptions::default()).adapter.get_info();
    let client = WgpuRuntime::client(&device);
    let mode = Mode::of_wgpu(&client, adapter.device_type == wgpu::DeviceType::Cpu);
    mode.choose::<WgpuRuntime>();
    let max_buffer_bytes = client.properties().memory.max_page_size;
    Some(Card { name: adapter.name, memory: None, max_buffer_bytes, mode })
}
