<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" cpuset="0x00000003,,0x00000003">
    <info name="HostName" value="made-up"/>
    <object type="NUMANode" os_index="0" cpuset="0x00000003,,0x00000003" local_memory="1073741824"/>
    <object type="Package" cpuset="0x00000001,,0x00000001">
      <object type="NUMANode" os_index="1" cpuset="0x00000001,,0x00000001" local_memory="1073741824"/>
      <object type="NUMANode" os_index="9" subtype="GPUMemory" cpuset="0x00000001,,0x00000001" local_memory="1073741824"/>
      <object type="Core" cpuset="0x00000001,,0x00000001">
        <object type="PU" os_index="0" cpuset="0x00000001"/>
        <object type="PU" os_index="64" cpuset="0x00000001,,0x0"/>
      </object>
      <object type="Bridge">
        <object type="PCIDev" pci_busid="0000:3a:00.0" pci_type="0380 [8086:0bd6] [8086:0000] 2f">
          <object type="OSDev" name="ze0">
            <info name="LevelZeroModel" value="Intel(R) Data Center GPU Max 1550"/>
            <object type="OSDev" name="ze0.0"/>
            <object type="OSDev" name="ze0.1"/>
          </object>
        </object>
        <object type="PCIDev" pci_busid="0000:02:00.0" pci_type="0300 [1a03:2000] [1a03:2000] 41"/>
        <object type="PCIDev" pci_busid="0000:00:02.0" pci_type="0300 [8086:46a6] [8086:0000] 0c"/>
        <object type="PCIDev" pci_busid="0000:03:00.0" pci_type="0680 [10de:1af1] [10de:0000] a1"/>
      </object>
    </object>
    <object type="Package" cpuset="0x00000002,,0x00000002">
      <object type="NUMANode" os_index="2" cpuset="0x00000002,,0x00000002" local_memory="1073741824"/>
      <object type="Core" cpuset="0x00000002,,0x00000002">
        <object type="PU" os_index="1" cpuset="0x00000002"/>
        <object type="PU" os_index="65" cpuset="0x00000002,,0x0"/>
      </object>
      <object type="PCIDev" pci_busid="0000:18:00.0" pci_type="0302 [10de:1eb8] [10de:12a2] a1">
        <info name="PCIDevice" value="TU104GL [Tesla T4]"/>
      </object>
    </object>
  </object>
</topology>
