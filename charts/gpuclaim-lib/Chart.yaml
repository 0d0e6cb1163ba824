apiVersion: v2
name: gpuclaim-lib
description: Templates and the settings schema that gpuclaim's charts share
type: library
version: 0.1.0
