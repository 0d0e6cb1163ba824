//! The inventory of nodes that are laid out on disk, with a kubelet on a socket.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod node;

use gpuclaim_agent::hardware::Hardware;
use gpuclaim_agent::inventory::{self, Facts, Memory};
use gpuclaim_api::{Device, DeviceFunction, DeviceUser, GPUNodeStatus};
use gpuclaim_model::Rules;
use node::kubelet::{Kubelet, State};
use node::{NVIDIA, Node, T4};

const GPU: &str = "nvidia.com/gpu";
const SMALL: &str = "nvidia.com/GRID_T4-2Q";
const LARGE: &str = "nvidia.com/GRID_T4-8Q";

/// Successive looks at one node.
#[derive(Default)]
struct Looks {
    status: GPUNodeStatus,
    memory: Memory,
    finished: Vec<DeviceUser>,
    rules: Rules,
}

impl Looks {
    /// Looks twice, since a status that does not settle would be written for ever.
    fn look(&mut self, node: &Node, state: &State) -> &mut Self {
        let _kubelet = Kubelet::start(&node.socket(), state.clone());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let offers = &runtime.block_on(gpuclaim_agent::kubelet::ask(&node.socket())).unwrap();
        let hardware = &Hardware::read(&node.sysfs(), &node.path("proc")).unwrap();
        let Self { status, memory, finished, rules } = self;
        *status =
            inventory::take(&Facts { hardware, offers, finished, previous: status, rules }, memory);
        let again =
            inventory::take(&Facts { hardware, offers, finished, previous: status, rules }, memory);
        assert_eq!(&again, status);
        self
    }

    /// As the controller counts; `None` leaves it to the node's allocatable.
    fn served(&self, resource: &str) -> Option<i32> {
        let devices = self.status.devices.iter();
        let devices = devices.filter(|device| device.resource_name.as_deref() == Some(resource));
        devices.map(|device| device.allocatable.unwrap()).reduce(|sum, units| sum + units)
    }

    fn device(&self, slot: &str) -> &Device {
        self.status.devices.iter().find(|device| device.pci_address.ends_with(slot)).unwrap()
    }

    fn problem(&self, slot: &str) -> &str {
        let device = self.device(slot);
        assert_eq!(device.healthy, Some(device.problem.is_none()));
        device.problem.as_deref().unwrap_or_default()
    }

    fn slots(&self) -> Vec<&str> {
        self.status.devices.iter().map(|device| &device.pci_address[5..]).collect()
    }
}

fn look(node: &Node, state: &State) -> Looks {
    std::mem::take(Looks::default().look(node, state))
}

fn offer(resource: &str, ids: impl IntoIterator<Item = impl ToString>) -> State {
    State::default().offer(resource, ids)
}

fn user(pod: &str) -> DeviceUser {
    DeviceUser { namespace: "team".into(), pod: pod.into() }
}

fn two_cards() -> Node {
    let node = Node::new();
    node.card("01:00.0", 1);
    node.card("02:00.0", 2);
    node
}

#[test]
fn cards_of_each_vendor_are_described() {
    let node = Node::new();
    node.card("01:00.0", 45).file("numa_node", "1");
    node.function("02:00.0", 0x1200, 0x1002, 0x74a1).driver("amdgpu").group(46);
    node.function("03:00.0", 0x0380, 0x8086, 0xfffe).driver("i915");
    let state = offer(GPU, [45]).offer("amd.com/gpu", ["0000:02:00.0"]).used_by("vm", GPU, "45");
    let seen = look(&node, &state.offer("gpu.intel.com/i915", ["card0-0"]));
    let expected = Device {
        pci_address: "0000:01:00.0".into(),
        vendor: Some("NVIDIA".into()),
        model: Some("TU104GL [Tesla T4]".into()),
        resource_name: Some(GPU.into()),
        healthy: Some(true),
        allocatable: Some(1),
        used_by: Some(user("vm")),
        driver: Some("vfio-pci".into()),
        numa_node: Some(1),
        iommu_group: Some(45),
        ..Device::default()
    };
    assert_eq!(seen.device("01:00.0"), &expected);
    assert!(seen.device("02:00.0").model.as_ref().unwrap().contains("MI300X"));
    let intel = seen.device("03:00.0");
    assert_eq!((intel.model.as_deref(), intel.numa_node), (Some("8086:fffe"), None));
    assert_eq!((seen.served("amd.com/gpu"), seen.served("gpu.intel.com/i915")), (Some(1), None));
    assert_eq!(seen.status.resource_names, ["amd.com/gpu", "gpu.intel.com/i915", GPU]);
}

#[test]
fn case_43_audio_functions_bmc_video_and_nvswitch_are_no_units() {
    let node = Node::new();
    for bus in 1..=4 {
        node.card(&format!("0{bus}:00.0"), bus);
        node.function(&format!("0{bus}:00.1"), 0x0403, NVIDIA, 0x10f8)
            .driver("vfio-pci")
            .group(bus);
    }
    node.function("05:00.0", 0x0300, 0x1a03, 0x2000).driver("ast").group(5);
    node.function("06:00.0", 0x0680, NVIDIA, 0x22a3).driver("vfio-pci").group(6);
    let state = offer(GPU, 1..=4).offer("nvidia.com/nvswitch", [6]);
    let seen = look(&node, &state.offer("nvidia.com/audio", ["0000:01:00.1"]));
    assert_eq!(seen.slots(), ["01:00.0", "02:00.0", "03:00.0", "04:00.0"]);
    assert_eq!((seen.served(GPU), &seen.status.resource_names), (Some(4), &vec![GPU.into()]));
}

#[test]
fn case_44_a_host_driver_in_the_group_blocks_passthrough_and_a_bridge_does_not() {
    let node = two_cards();
    node.function("01:00.1", 0x0403, NVIDIA, 0x10f8).driver("snd_hda_intel").group(1);
    node.function("00:02.0", 0x0604, 0x8086, 0x2030).driver("pcieport").group(2);
    node.function("02:00.1", 0x0403, NVIDIA, 0x10f8).group(2);
    node.card("03:00.0", 3).driver("nouveau");
    let seen = look(&node, &offer(GPU, 1..=3));
    assert_eq!(
        seen.problem("01:00.0"),
        "IOMMU group 1 cannot be passed through: 0000:01:00.1 is bound to snd_hda_intel; \
         bind the whole group to vfio-pci"
    );
    assert!(seen.problem("03:00.0").contains("it is bound to nouveau"));
    assert_eq!((seen.problem("02:00.0"), seen.served(GPU)), ("", Some(1)));

    // Containers need no group.
    node.folder("01:00.0").driver("nvidia");
    assert_eq!(look(&node, &offer(GPU, [node.nvml("01:00.0", 1)])).served(GPU), Some(1));
}

#[test]
fn case_45_two_gpus_offered_as_one_group_are_one_unit() {
    let node = two_cards();
    node.folder("02:00.0").group(1);
    let seen = look(&node, &offer(GPU, [1, 1]).used_by("vm", GPU, "1"));
    assert_eq!((seen.served(GPU), seen.problem("02:00.0")), (Some(1), ""));
    assert_eq!(seen.device("02:00.0").used_by, Some(user("vm")));
}

#[test]
fn case_46_mediated_devices_count_by_profile() {
    let node = two_cards();
    node.folder("01:00.0").driver("nvidia");
    node.folder("02:00.0").driver("nvidia");
    let small =
        [11, 12, 13].map(|group| node.mdev("01:00.0", group, "nvidia-231", Some("GRID T4-2Q")));
    let large = [21, 22].map(|group| node.mdev("02:00.0", group, "nvidia-233", None));
    for state in
        [offer(SMALL, &small).offer(LARGE, &large), offer(SMALL, 11..=13).offer(LARGE, 21..=22)]
    {
        let seen = look(&node, &state);
        assert_eq!((seen.served(SMALL), seen.served(LARGE)), (Some(3), Some(2)));
        let profiles = ["01:00.0", "02:00.0"].map(|slot| seen.device(slot).profile.as_deref());
        assert_eq!(profiles, [Some("GRID T4-2Q"), Some("nvidia-233")]);
    }
}

#[test]
fn case_46_only_virtual_functions_with_a_profile_count() {
    let node = Node::new();
    let vfs = node.sriov_card(1, 32, 4);
    let seen = look(&node, &offer(GPU, &vfs[..4]));
    assert_eq!((seen.served(GPU), seen.status.devices.len()), (Some(4), 33));
    assert!(seen.status.devices.iter().all(|device| device.healthy == Some(true)));
    let (parent, first) = (seen.device("01:00.0"), seen.device("01:00.4"));
    assert_eq!((parent.function, parent.vfs), (DeviceFunction::Pf, Some(32)));
    assert_eq!((first.function, first.profile.as_deref()), (DeviceFunction::Vf, Some("1145")));

    // A plugin that goes by vendor and device alone offers the parent and the empty functions too.
    let seen = look(&node, &offer(GPU, 100..=132));
    assert_eq!(seen.served(GPU), Some(4));
    assert!(seen.problem("01:01.0").contains("has no vGPU profile"));
}

#[test]
fn case_47_a_withdrawn_device_names_its_live_user() {
    let node = two_cards();
    let state = offer(GPU, [2]).used_by("vm", GPU, "1").used_by("job", GPU, "2");
    let mut looks = Looks { finished: vec![user("job")], ..Looks::default() };
    let seen = looks.look(&node, &state);
    assert!(seen.problem("01:00.0").starts_with("it is no longer allocatable as nvidia.com/gpu"));
    assert_eq!(seen.device("01:00.0").used_by, Some(user("vm")));
    assert_eq!((&seen.device("02:00.0").used_by, seen.served(GPU)), (&None, Some(1)));
}

#[test]
fn a_parent_with_one_withdrawn_unit_serves_the_rest() {
    let node = Node::new();
    node.card("01:00.0", 1).driver("nvidia");
    let ids = [11, 12, 13].map(|group| node.mdev("01:00.0", group, "nvidia-231", None));
    let seen = look(&node, &offer(SMALL, &ids[1..]).used_by("vm", SMALL, &ids[0]));
    assert!(seen.problem("01:00.0").starts_with("one of its units is no longer allocatable"));
    assert_eq!(seen.served(SMALL), Some(2));
}

#[test]
fn an_idle_card_that_is_withdrawn_is_unhealthy_until_it_returns_or_is_set_up_anew() {
    let node = two_cards();
    let mut looks = look(&node, &offer(GPU, 1..=2));
    assert_eq!(looks.look(&node, &State::default()).served(GPU), Some(0));
    assert_eq!(looks.look(&node, &offer(GPU, [2])).served(GPU), Some(1));
    assert!(looks.problem("01:00.0").contains("no longer allocatable"));
    node.folder("01:00.0").driver("nvidia");
    assert_eq!(looks.look(&node, &offer(GPU, [2])).problem("01:00.0"), "");
    assert_eq!(looks.device("01:00.0").resource_name, None);
}

#[test]
fn case_48_a_card_that_leaves_the_bus_is_listed_while_it_is_offered() {
    let node = two_cards();
    let nvml = [node.nvml("01:00.0", 1), node.nvml("02:00.0", 2)];
    node.function("01:00.1", 0x0403, NVIDIA, 0x10f8).group(1);
    for ids in [["1", "2"], ["0000:01:00.0", "0000:02:00.0"], [&nvml[0], &nvml[1]]] {
        let state = offer(GPU, ids);
        let mut looks = look(&node, &state);
        node.unplug("01:00.0");
        // The GPUNode alone remembers the card, as after a restart of the agent.
        looks.memory = Memory::default();
        assert_eq!(looks.look(&node, &state).served(GPU), Some(1), "{ids:?}");
        assert_eq!(looks.problem("01:00.0"), "it is gone from the PCI bus");
        assert_eq!(looks.device("01:00.0").model.as_deref(), Some("TU104GL [Tesla T4]"));
        node.card("01:00.0", 1);
        assert_eq!(looks.look(&node, &state).served(GPU), Some(2));
        node.unplug("01:00.0");
        assert_eq!(looks.look(&node, &offer(GPU, &ids[1..])).slots(), ["02:00.0"]);
        node.card("01:00.0", 1);
    }
}

#[test]
fn case_48_uuids_are_remembered_when_their_card_leaves() {
    let node = two_cards();
    let state =
        offer(SMALL, [node.mdev("01:00.0", 11, "a", None)]).offer(GPU, [node.nvml("02:00.0", 2)]);
    let mut looks = look(&node, &state);
    node.unplug("01:00.0");
    node.unplug("02:00.0");
    std::fs::remove_dir_all(node.sysfs().join("bus/mdev")).unwrap();
    std::fs::remove_dir_all(node.path("proc")).unwrap();
    looks.look(&node, &state);
    assert_eq!((looks.served(SMALL), looks.served(GPU)), (Some(0), Some(0)));
}

#[test]
fn case_48_cards_at_new_addresses_leave_no_ghosts() {
    for [old, new] in
        [[["1", "2"]; 2], [["0000:01:00.0", "0000:02:00.0"], ["0000:41:00.0", "0000:42:00.0"]]]
    {
        let mut looks = look(&two_cards(), &offer(GPU, old));
        let node = Node::new();
        node.card("41:00.0", 1);
        node.card("42:00.0", 2);
        looks.look(&node, &offer(GPU, new));
        assert_eq!((looks.slots(), looks.served(GPU)), (vec!["41:00.0", "42:00.0"], Some(2)));
    }
}

#[test]
fn case_49_a_path_for_an_id_maps_to_nothing() {
    let node = two_cards();
    let seen = look(&node, &offer(GPU, ["../../bus/mdev", "../devices/0000:01:00.0", "2"]));
    assert_eq!((seen.served(GPU), &seen.device("01:00.0").resource_name), (Some(1), &None));
}

#[test]
fn a_name_is_counted_by_card_only_if_all_its_units_can_be_traced() {
    let node = two_cards();
    let unknown = "GPU-4b20d080-1b54-4048-85b3-000000000002";
    let card = node.nvml("01:00.0", 1);
    let mut looks = look(&node, &offer(GPU, [format!("{card}::0"), format!("{card}::1")]));
    assert_eq!(looks.served(GPU), Some(2));
    for ids in [[&card, unknown], ["MIG-a", "MIG-b"]] {
        looks.look(&node, &offer(GPU, ids));
        assert_eq!((looks.served(GPU), looks.problem("01:00.0")), (None, ""));
        assert_eq!(looks.status.resource_names, [GPU]);
    }

    let ids = [("01:00.0", 11), ("01:00.0", 12), ("02:00.0", 13)]
        .map(|(slot, group)| node.mdev(slot, group, "a", None));
    let mixed = look(&node, &offer(SMALL, &ids[..1]).offer(LARGE, &ids[1..]));
    assert_eq!((mixed.served(SMALL), mixed.served(LARGE)), (None, None));
}

#[test]
fn other_plugins_devices_are_no_gpus() {
    let node = two_cards();
    let state = offer("example.com/t4", [1])
        .offer("rdma/hca", 0..100)
        .offer("devices.kubevirt.io/kvm", ["kvm0"]);
    let seen = look(&node, &state);
    assert_eq!((seen.served("example.com/t4"), seen.status.resource_names.len()), (Some(1), 1));

    let rules = Rules { ignored_resource_names: [GPU.into()].into(), ..Rules::default() };
    let mut looks = Looks { rules, ..look(&node, &offer(GPU, [1])) };
    assert!(looks.look(&node, &offer(GPU, [1])).status.resource_names.is_empty());
}

#[test]
fn a_missing_or_garbled_file_costs_one_fact_and_no_unit() {
    let node = Node::new();
    for file in ["class", "vendor", "device", "numa_node", "driver", "iommu_group"] {
        node.card("01:00.0", 1);
        let mut looks = look(&node, &offer(GPU, [1]));
        let folder = node.folder("01:00.0").without(file);
        assert_eq!(looks.look(&node, &offer(GPU, [1])).served(GPU), Some(1), "{file}");
        std::fs::write(folder.0.join(file), b"0x\xff\xfe\0".repeat(5000)).unwrap();
        assert_eq!(looks.look(&node, &offer(GPU, [1])).served(GPU), Some(1), "{file}");
        assert_eq!(looks.problem("01:00.0"), "", "{file}");
    }
    node.function("02:00.0", 0x0302, NVIDIA, T4).without("class").without("device");
    assert_eq!(look(&node, &offer(GPU, ["0000:02:00.0"])).served(GPU), Some(1));
}

#[test]
fn a_wrong_sysfs_is_an_error_and_a_machine_without_pci_is_empty() {
    let node = Node::new();
    let error = Hardware::read(&node.path("elsewhere"), &node.path("proc")).unwrap_err();
    assert!(error.to_string().contains("--sysfs must name"), "{error}");
    std::fs::remove_dir_all(node.sysfs().join("bus/pci")).unwrap();
    assert_eq!(look(&node, &State::default()).status, GPUNodeStatus::default());
}
